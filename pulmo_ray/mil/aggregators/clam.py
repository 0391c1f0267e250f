"""CLAM (Lu et al. 2021): gated attention, whose surest tiles also train a classifier of tiles."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import HIDDEN, GatedScores, pool, projection

_INSTANCE_WEIGHT = 0.3 / 0.7


class ClamSingle(Aggregator):
    per_class = False

    def __init__(self, width: int, outputs: int, tiles: int, subtyping: bool) -> None:
        super().__init__()
        self.tiles, self.subtyping = tiles, subtyping
        self.feature = projection(width)
        self.attention = GatedScores(outputs if self.per_class else 1)
        self.classifier = nn.Linear(HIDDEN, outputs)
        self.instance_classifiers = nn.ModuleList(nn.Linear(HIDDEN, 2) for _ in range(outputs))

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        hidden = self.feature(tiles)
        attention, pooled = pool(self.attention(hidden), hidden)
        # With a map for each class, row c of the classifier reads the mean under map c.
        logits = self.classifier(pooled).expand(self.classifier.out_features, -1).diagonal()
        attention = attention.expand(len(logits), -1)
        if target is None or target.label is None:
            return Output(logits, attention[logits.argmax()])
        return Output(
            logits, attention[target.label], _INSTANCE_WEIGHT * self._instance_loss(hidden, attention, target.label)
        )

    def _instance_loss(self, hidden: Tensor, attention: Tensor, label: int) -> Tensor:
        """The bag's class has its top tiles as 1 and its bottom tiles as 0; other classes have their top tiles as 0."""
        count = max(min(self.tiles, len(hidden) // 2), 1)
        losses = []
        for index in range(len(attention)) if self.subtyping else [label]:
            order = attention[index].argsort(descending=True)
            rows = torch.cat([order[:count], order[count:][-count:]]) if index == label else order[:count]
            targets = (torch.arange(len(rows), device=rows.device) < count * (index == label)).long()
            losses.append(cross_entropy(self.instance_classifiers[index](hidden[rows]).float(), targets))
        return torch.stack(losses).mean()


class ClamMulti(ClamSingle):
    per_class = True
