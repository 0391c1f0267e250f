"""Aggregators on full-size bags, beside scikit-learn's ridge on each bag's mean. Figures are means over the cohorts.

Each cohort folder has feature files of ResNet-50 and labels.csv. Lymph nodes have a `label` of negative, itc, micro or
macro, with `focus_mm` and `pn`. Tumours have the targets that are named below.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.metrics import cohen_kappa_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pulmo_ray
from benchmarks.common import print_row
from pulmo_ray.pipelines.runtime.session import ray_session
from tests.support import auc_within_folds, shards_of

SIZES, STAGES = ["negative", "itc", "micro", "macro"], ["pN0", "pN0(i+)", "pN1mi", "pN1", "pN2"]
BINARY = ["subtype", "marker", "mutation_a", "mutation_c"]
OTHERS = {
    "survival": {"time": "months", "event": "died"},
    "tumour_percent": {"target": "tumour_percent", "kind": "regression"},
    "grade": {"target": "grade", "kind": "ordinal"},
}


def overall(table: pd.DataFrame) -> pd.Series:
    return table[table["class"] == "overall"].set_index("metric")["value"]


def nodes(cohort: Path, aggregator: str, out: Path, holdout: float | None) -> dict[str, float]:
    options = {"labels": cohort / "labels.csv", "target": "label", "order": SIZES, "aggregator": aggregator}
    split = {"holdout": holdout} if holdout else {}
    scores = overall(pulmo_ray.train(cohort / "store", out=out, **options, **split).table)
    truth = pd.read_csv(cohort / "labels.csv").set_index("slide_id")
    found = pd.read_csv(out / "predictions.csv").set_index("sample_id")
    truth = truth.loc[found.index]
    recalls = (found["call"] == found["label"]).groupby(found["label"]).mean()
    errors = (found.get("focus_mm", np.nan) - truth["focus_mm"])[truth["label"].isin(SIZES[2:])].abs()
    pulmo_ray.evaluate(out / "predictions.csv", stage="camelyon17", resamples=100, out=out / "staged")
    stages = pd.read_csv(out / "staged/stages.csv").set_index("patient_id")["stage"]
    kappa = cohen_kappa_score(truth.groupby("patient_id")["pn"].first(), stages, labels=STAGES, weights="quadratic")
    return {
        **{name: scores[name] for name in ("auc", "accuracy")},
        **{f"{name} recall": recalls[name] for name in ("itc", "micro")},
        "size error, mm": errors.median(),
        "pN kappa": kappa,
    }


def tumours(cohort: Path, aggregator: str, out: Path, with_others: bool) -> dict[str, float]:
    options = {"labels": cohort / "labels.csv", "aggregator": aggregator}
    panel = pulmo_ray.train(cohort / "store", target=BINARY, out=out / "panel", **options).table
    scores = dict(zip(panel["target"], panel["value"], strict=True)) | {"their mean": panel["value"].mean()}
    for name, outcome in OTHERS.items() if with_others else ():
        scores[name] = overall(pulmo_ray.train(cohort / "store", out=out / name, **options, **outcome).table).iloc[0]
    return scores


def ridge(cohort: Path, splits: pd.DataFrame) -> dict[str, float]:
    """It is fitted on each fold's training and validation rows."""
    truth, shards, scores = pd.read_csv(cohort / "labels.csv").set_index("slide_id"), shards_of(cohort / "store"), {}
    means = np.stack([shards[name].embeddings.mean(axis=0, dtype=float) for name in truth.index])
    fold = splits[splits["role"] == "test"].set_index("sample_id")["fold"][truth.index].to_numpy()
    for target in BINARY:
        label, guess = pd.factorize(truth[target], sort=True)[0], np.zeros(len(truth))
        for tested in (fold == number for number in set(fold)):
            model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(0, 6, 13))).fit(means[~tested], label[~tested])
            guess[tested] = model.predict(means[tested])
        scores[target] = auc_within_folds(pd.DataFrame({"label": label, "prob_1": guess, "fold": fold}), 1)
    return scores | {"their mean": np.mean(list(scores.values()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", type=Path, nargs="+")
    parser.add_argument("--aggregator", nargs="+", default=["auto", "mean"])
    parser.add_argument("--binary-only", action="store_true", help="of the tumours, leave out the other kinds of task")
    parser.add_argument("--holdout", type=float, help="of the nodes, test on this share in place of five folds")
    args, rows = parser.parse_args(), []
    with ray_session():
        for cohort in args.cohorts:
            pulmo_ray.import_features(cohort, encoder="resnet50", out=cohort / "store")
            has_nodes = "pn" in pd.read_csv(cohort / "labels.csv")
            for name in args.aggregator:
                with tempfile.TemporaryDirectory() as scratch:
                    out, started = Path(scratch), time.perf_counter()
                    scores = (
                        nodes(cohort, name, out, args.holdout)
                        if has_nodes
                        else tumours(cohort, name, out, not args.binary_only)
                    )
                    rows.append({"model": name, **scores, "seconds": time.perf_counter() - started})
                    if not has_nodes and name == args.aggregator[-1]:
                        rows.append({"model": "ridge", **ridge(cohort, pd.read_csv(out / "panel/splits.csv"))})
    table = pd.DataFrame(rows).groupby("model", sort=False).mean()
    print_row("Model", *table.columns)
    for name, row in table.iterrows():
        print_row(name, *row.map("{:.3f}".format))


if __name__ == "__main__":
    main()
