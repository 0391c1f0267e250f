"""Training steps beside torchmil and mambapy, and a whole cross-validation beside a plain loop."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.common import PEERS, PULMO, TUNED_ALLOCATOR, peer_python, print_row, timed
from tests.support import shards_of, write_store


def steps() -> None:
    pythons = {"pulmo": sys.executable, "peer": peer_python("mil", "torchmil", "mambapy")}
    print_row("Step", "pulmo, ms", "Peer, ms", "pulmo is faster by", "pulmo, MB", "Peer, MB")
    for name in ("abmil", "transmil", "mamba"):
        lines = [
            timed([python, PEERS / "mil_step.py", side, name], **TUNED_ALLOCATOR)[1] for side, python in pythons.items()
        ]
        (ours, our_memory), (theirs, their_memory) = (map(float, line.split()) for line in lines)
        print_row(name, ours, theirs, theirs / ours, round(our_memory), round(their_memory))


def generated(root: Path) -> tuple[Path, Path]:
    """60 bags of about 1,000 tiles; a twentieth of a tumour's tiles are shifted."""
    rng, bags = np.random.default_rng(0), {}
    for patient in range(60):
        bags[f"s{patient}"] = tiles = rng.normal(size=(rng.integers(500, 1500), 1024))
        tiles[::20, :128] += patient % 2
    pd.DataFrame({"slide_id": list(bags), "patient_id": list(bags), "label": np.arange(60) % 2}).to_csv(
        root / "labels.csv", index=False
    )
    return write_store(root / "store", bags), root / "labels.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="a store of 1,024 values a tile; default: generated")
    parser.add_argument("--labels", type=Path, help="its slide_id, patient_id and a label of two classes")
    args = parser.parse_args()
    if not args.store:
        steps()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        store, labels = (args.store, args.labels) if args.store else generated(root)
        for name, shard in shards_of(store).items():
            torch.save(torch.from_numpy(shard.embeddings).float(), root / f"{name}.pt")
        ours, _ = timed(
            [
                *PULMO,
                "train",
                store,
                "--labels",
                labels,
                "--target",
                "label",
                "--aggregator",
                "abmil",
                "--out",
                root / "run",
            ]
        )
        theirs, auc = timed([sys.executable, PEERS / "plain_train.py", root, labels, root / "run/splits.csv"])
        score = pd.read_csv(root / "run/metrics.csv")["value"][0]
        print_row("Five folds of ABMIL", "Seconds", "AUC", "pulmo is faster by")
        print_row("pulmo", ours, f"{score:.3f}", "")
        print_row("Plain loop", theirs, f"{float(auc):.3f}", theirs / ours)


if __name__ == "__main__":
    main()
