"""A sweep beside one plain script for each trial, and what Ray Tune adds to the trials' own time."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import pulmo_ray
from benchmarks.common import PEERS, print_row, timed
from benchmarks.train import generated
from pulmo_ray.crossval.scheduler import Scheduler
from pulmo_ray.pipelines.runtime.session import ray_session
from tests.support import shards_of

RATES = ("1e-4", "2e-4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="a store of 1,024 values a tile; default: generated")
    parser.add_argument("--labels", type=Path, help="its slide_id, patient_id and a label of two classes")
    args = parser.parse_args()
    tuning, run_trials = [], Scheduler.run

    def clocked(*arguments: Any) -> None:
        with ray_session():  # Starting Ray counts for the sweep, but is not Tune's doing.
            started = time.perf_counter()
            run_trials(*arguments)
            tuning.append(time.perf_counter() - started)

    Scheduler.run = clocked
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        store, labels = (args.store, args.labels) if args.store else generated(root)
        started = time.perf_counter()
        board = pulmo_ray.sweep(
            store, labels=labels, target="label", space=f"learning_rate={','.join(RATES)}", out=root / "run"
        ).table
        ours, theirs = time.perf_counter() - started, 0.0
        for name, shard in shards_of(store).items():
            torch.save(torch.from_numpy(shard.embeddings).float(), root / f"{name}.pt")
        for rate in RATES:
            for _, rows in pd.read_csv(root / "run/splits.csv", dtype=str).groupby("fold"):
                rows.to_csv(root / "fold.csv", index=False)
                theirs += timed([sys.executable, PEERS / "plain_train.py", root, labels, root / "fold.csv", rate])[0]
    own = board["seconds"].sum() / (os.cpu_count() or 1)
    print_row(
        "Ten trials of ABMIL", "pulmo, s", "Plain scripts, s", "pulmo is faster by", "Trials, s a core", "Tune adds"
    )
    print_row("", ours, theirs, theirs / ours, own, f"{sum(tuning) / own - 1:.0%}")


if __name__ == "__main__":
    main()
