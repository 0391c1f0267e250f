"""Does pretraining help? k-NN and linear-probe accuracy on held-out source photographs, before and after.

The folder has patches and an index.csv of path, label and group (the photograph that a patch was cut from).
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pulmo_ray
from benchmarks.common import WORK, print_row
from pulmo_ray.base.devices import prepare_process
from pulmo_ray.dino.views import draw, make_views
from pulmo_ray.encoders.embedder import Embedder
from pulmo_ray.encoders.resolve import Encoder, resolve_encoders
from pulmo_ray.stats.resampling import Z, wilson
from pulmo_ray.stats.scores import interval_text


def load(paths: pd.Series, encoder: Encoder) -> np.ndarray:
    shape = encoder.spec.transform
    margin = (shape.resize - shape.size) // 2
    images = [Image.open(path).convert("RGB").resize((shape.resize,) * 2, Image.Resampling.BICUBIC) for path in paths]
    return np.stack(images)[:, margin : margin + shape.size, margin : margin + shape.size]


def disturbed(tiles: np.ndarray) -> np.ndarray:
    """Each tile under one draw of the second view: cropped, and with other colours."""
    views = (make_views(torch.from_numpy(tile[None]), draw(1, 0, [at]))[1] for at, tile in enumerate(tiles))
    return np.stack([view.round().byte().numpy() for view in views])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patches", type=Path)
    parser.add_argument("--encoder", default="timm:vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--learning-rate", type=float)
    args = parser.parse_args()
    index = pd.read_csv(args.patches / "index.csv").assign(
        path=lambda rows: f"{args.patches.absolute()}/" + rows["path"]
    )
    photographs = index.drop_duplicates("group")  # One patch of each, so that the tested ones are independent.
    tested = photographs.groupby("label").sample(frac=0.5, random_state=0)
    known = photographs.drop(tested.index)
    (work := WORK / "adaptation").mkdir(parents=True, exist_ok=True)
    index[~index["group"].isin(tested["group"])][["path"]].to_csv(work / "train.csv", index=False)
    options = {"steps": args.steps, "batch": args.batch, "learning_rate": args.learning_rate}
    out = work / "-".join(map(str, options.values()))
    print(
        pulmo_ray.pretrain(
            work / "train.csv", encoder=args.encoder, out=out, tiles=work / "tiles", workers=2, **options
        )
    )

    prepare_process(torch.get_num_threads())
    encoders = resolve_encoders([args.encoder, str(out)])
    plain = load(tested["path"], encoders[0])
    sets = {"known": load(known["path"], encoders[0]), "as they are": plain, "disturbed": disturbed(plain)}
    features = []
    for encoder in encoders:
        if not (kept := work / f"{encoder.spec.name}.npz").exists():
            embed = Embedder(encoder, "cpu", "fp32")
            np.savez(kept, **{name: embed(tiles).astype(np.float32) for name, tiles in sets.items()})
        features.append(np.load(kept))
    moved = torch.cosine_similarity(*(torch.from_numpy(side["as they are"]) for side in features))
    print(f"{len(tested)} held-out photographs. Mean cosine of their features before and after: {moved.mean():.4f}")
    for when, side in zip(("Before", "After"), features, strict=True):
        pair = [torch.from_numpy(side[kind] - side["as they are"].mean(axis=0)) for kind in list(sets)[1:]]
        alike = torch.cosine_similarity(*pair).mean()
        print(f"{when}: a patch's centred features have a cosine of {alike:.2f} with its view's.")
    probes = {
        "20 nearest neighbours": KNeighborsClassifier(20, metric="cosine"),
        "Linear probe": make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)),
    }
    print_row("Held-out patches", "Classifier", "Before", "After", "Paired difference")
    for kind in list(sets)[1:]:
        for name, probe in probes.items():
            right = [
                probe.fit(f["known"], known["label"]).predict(f[kind]) == tested["label"].to_numpy() for f in features
            ]
            gain = right[1].astype(float) - right[0]
            half = Z * gain.std(ddof=1) / len(gain) ** 0.5
            shares = [interval_text(r.mean(), *wilson(r.mean(), np.float64(len(r)))) for r in right]
            print_row(kind, name, *shares, interval_text(gain.mean(), gain.mean() - half, gain.mean() + half))


if __name__ == "__main__":
    main()
