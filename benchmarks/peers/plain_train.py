"""ABMIL as the papers train it: float32, a .pt file loaded at each step, one fold after another. Prints the AUC.

Usage: PT_FOLDER LABELS SPLITS [RATE]. It is given our splits, and stops early as PulmoFoundation does.
"""

import copy
import sys

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

folder, labels, splits, rate = [*sys.argv[1:], "2e-4"][:4]
label = pd.read_csv(labels, dtype=str).set_index("slide_id")["label"].astype("category").cat.codes


def logits(model: nn.ModuleList, slide: str) -> torch.Tensor:
    hidden = model[0](torch.load(f"{folder}/{slide}.pt", weights_only=True))
    return model[2](model[1](hidden).softmax(0).T @ hidden)


@torch.no_grad()
def predict(model: nn.ModuleList, slides: pd.Series) -> pd.Series:
    return pd.Series([logits(model.eval(), slide).softmax(1)[0, 1].item() for slide in slides], slides)


torch.manual_seed(0)
tested = []
for _, rows in pd.read_csv(splits, dtype=str).groupby("fold"):
    train, val, test = (rows.loc[rows["role"] == role, "sample_id"] for role in ("train", "val", "test"))
    project = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(0.25))
    model = nn.ModuleList(
        [project, nn.Sequential(nn.Linear(512, 128), nn.Tanh(), nn.Linear(128, 1)), nn.Linear(512, 2)]
    )
    optimiser = torch.optim.Adam(model.parameters(), float(rate), weight_decay=1e-5)
    schedule, best = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 25), (-1.0, 0, model)
    for epoch in range(25):
        for slide in train.sample(frac=1, random_state=epoch):
            nn.functional.cross_entropy(logits(model.train(), slide), torch.tensor([int(label[slide])])).backward()
            optimiser.step()
            optimiser.zero_grad()
        schedule.step()
        if (score := roc_auc_score(label[val], predict(model, val))) > best[0]:
            best = (score, epoch, copy.deepcopy(model))
        if epoch - best[1] >= 10:
            break
    tested.append(predict(best[2], test))
scores = pd.concat(tested)
print(roc_auc_score(label[scores.index], scores))
