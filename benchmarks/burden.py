"""Every aggregator, and HiLA's ablation, on cohorts whose label (negative, itc, micro or macro) is tumour burden.

Each cohort folder has slides/ and labels.csv. An itc slide has a focus of one tile. Running again resumes.
"""

import argparse
from pathlib import Path

import pandas as pd

import pulmo_ray
from benchmarks.common import WORK, print_row
from pulmo_ray.mil.registry import AGGREGATORS

SWEEPS = [
    {"aggregator": [name for name, spec in AGGREGATORS.items() if not spec.weights]},
    {"aggregator": "hila", "space": ["separation=0", "class_weights=true,false"]},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", type=Path, nargs="+")
    rows = []
    for cohort in parser.parse_args().cohorts:
        store, out = WORK / "burden" / cohort.name / "store", WORK / "burden" / cohort.name / "sweep"
        pulmo_ray.extract(cohort / "slides", encoder="resnet50", out=store)
        for options in SWEEPS:
            board = pulmo_ray.sweep(
                store, labels=cohort / "labels.csv", target="label", encoder="resnet50", out=out, **options
            ).table
            for row in board.itertuples():
                found = pd.read_csv(out / row.predictions)
                right = found.filter(like="prob_").idxmax(axis=1) == "prob_" + found["label"]
                rows.append(
                    (row.name.partition(" + ")[2], row.test, right.mean(), right[found["label"] == "itc"].mean())
                )
    table = pd.DataFrame(rows, columns=["name", "auc", "accuracy", "recall"]).groupby("name")
    print_row("Aggregator", "Macro AUC of each cohort", "Mean", "Accuracy", "Recall of single-tile foci")
    for name, own in sorted(table, key=lambda pair: -pair[1]["auc"].mean()):
        means = own.drop(columns="name").mean().map("{:.3f}".format)
        print_row(f"`{name}`", ", ".join(own["auc"].map("{:.3f}".format)), *means)


if __name__ == "__main__":
    main()
