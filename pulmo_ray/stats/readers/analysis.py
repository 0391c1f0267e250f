"""Every analysis of PulmoFoundation's crossover trial, as rows of one table."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from pulmo_ray.stats.readers.agreement import agreement
from pulmo_ray.stats.readers.models import Row, effect, share
from pulmo_ray.stats.readers.reads import CONDITIONS
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL

OUTCOMES = ("improved", "confirmed", "resilient", "failed")
FAILURES = ("missed_opportunity", "accuracy_loss", "both_failed", "strict_harm")
_ENDS = ("estimate", "low", "high", "two_way_low", "two_way_high")
_COLUMNS = ["analysis", "group", "estimate", "low", "high", "p", "two_way_low", "two_way_high", "two_way_p"]
_TERTILES = np.array(["low", "middle", "high"], object)
_NEEDS = {
    "task": "accuracy and agreement by task",
    "experience": "accuracy by experience",
    "period": "condition x period, and the first period alone",
    "ai_probability": "accuracy by the model's confidence",
    "seconds": "the time ratio",
    "confidence": "confidence and Cohen's d",
    "ai_prediction": "the outcome classes",
}
Results = Iterator[tuple[str, str, Row]]


def analyse(reads: pd.DataFrame, resampler: Resampler) -> tuple[pd.DataFrame, list[str]]:
    """The results, and the analyses that were skipped."""
    skipped = [f"Skipped {what}: no {column} column." for column, what in _NEEDS.items() if column not in reads]
    reads = reads.assign(difficulty=_difficulty(reads))
    if "ai_probability" in reads:
        reads["model_confidence"] = _model_confidence(reads)
    parts = [_accuracy(reads), _agreement(reads, resampler)]
    steps = {"period": _periods, "seconds": _time, "confidence": _confidence, "ai_prediction": _outcomes}
    parts += [step(reads) for column, step in steps.items() if column in reads]
    rows = [{"analysis": analysis, "group": group, **row} for part in parts for analysis, group, row in part]
    table = pd.DataFrame(rows, columns=[*_COLUMNS, "count", "n", "note"])
    return table.astype({"count": "Int64"}).fillna({"note": ""}), skipped


def _scaled(row: Row, scale: Callable[[float], float]) -> Row:
    with np.errstate(over="ignore"):
        return row | {end: scale(row[end]) for end in _ENDS if end in row}


def _tertiles(values: pd.Series, within: list[pd.Series]) -> pd.Series:
    """Put values in tertiles by mid-rank, so that equal values stay together."""
    groups = values.groupby(within)
    place = ((groups.rank() - 0.5) / groups.transform("count") * 3).dropna().astype(int)
    return pd.Series(_TERTILES[place], place.index).reindex(values.index)


def _task(reads: pd.DataFrame) -> pd.Series:
    return reads["task"] if "task" in reads else pd.Series("", reads.index)


def _model_confidence(reads: pd.DataFrame) -> pd.Series:
    cases = reads.drop_duplicates("case").set_index("case")
    return reads["case"].map(_tertiles(cases["ai_probability"], [_task(cases)]))


def _difficulty(reads: pd.DataFrame) -> pd.Series:
    """Rate each case's difficulty for each reader.

    From the other readers' unassisted errors. With a reader's own, hard cases would improve by chance alone.
    """
    unassisted = ~reads["assisted"]
    counts = pd.DataFrame({"errors": (1 - reads["correct"]) * unassisted, "reads": unassisted.astype(float)})
    pair = reads.groupby(["reader", "case"]).ngroup()
    others = counts.groupby(reads["case"]).transform("sum") - counts.groupby(pair).transform("sum")
    first = ~pair.duplicated()
    tertile = _tertiles((others["errors"] / others["reads"])[first], [reads["reader"][first], _task(reads)[first]])
    return pair.map(tertile.set_axis(pair[first]))


def _strata(reads: pd.DataFrame, *columns: str) -> Iterator[tuple[str, pd.DataFrame]]:
    yield ALL, reads
    for column in (column for column in columns if column in reads):
        present = set(reads[column].dropna())
        for level in [t for t in _TERTILES if t in present] if present <= set(_TERTILES) else sorted(present):
            yield f"{column}={level}", reads[reads[column] == level]


def _arm(stratum: str, condition: str | None) -> str:
    return stratum if condition is None else condition if stratum == ALL else f"{stratum}, {condition}"


def _arms(reads: pd.DataFrame, stratum: str) -> Iterator[tuple[str, pd.DataFrame]]:
    for assisted, condition in enumerate(CONDITIONS):
        yield _arm(stratum, condition), reads[reads["assisted"] == assisted]


def _accuracy(reads: pd.DataFrame) -> Results:
    for stratum, part in _strata(reads, "task", "experience", "model_confidence", "difficulty"):
        for group, arm in _arms(part, stratum):
            yield "accuracy", group, share(arm["correct"], arm)
        row = effect(part, "correct", ["task", "experience"], by_pair=stratum == ALL)
        yield "odds_ratio", stratum, _scaled(row, np.exp)
    for group, part in reads.groupby("reader"):
        for name, arm in _arms(part, f"reader={group}"):
            yield "reader_accuracy", name, share(arm["correct"], arm)


def _periods(reads: pd.DataFrame) -> Results:
    yield "period_interaction", ALL, _scaled(effect(reads, "correct", ["experience"], by_period=True), np.exp)
    first = reads[reads["period"] == 1]
    yield "first_period_odds_ratio", ALL, _scaled(effect(first, "correct", ["experience"]), np.exp)


def _time(reads: pd.DataFrame) -> Results:
    reads = reads.assign(log_seconds=np.log(reads["seconds"]))
    for stratum, part in _strata(reads, "task", "experience"):
        for group, arm in _arms(part, stratum):
            yield "median_seconds", group, {"estimate": arm["seconds"].median(), "n": arm["seconds"].count()}
        yield "time_ratio", stratum, _scaled(effect(part, "log_seconds", ["task", "experience"]), np.exp)


def _confidence(reads: pd.DataFrame) -> Results:
    for stratum, part in _strata(reads.dropna(subset="confidence"), "task", "experience"):
        for group, arm in _arms(part, stratum):
            yield "mean_confidence", group, {"estimate": arm["confidence"].mean(), "n": len(arm)}
        row = effect(part, "confidence", ["task", "experience"])
        yield "confidence_difference", stratum, row
        deviations = part["confidence"] - part.groupby("assisted")["confidence"].transform("mean")
        pooled = np.sqrt((deviations**2).sum() / max(len(part) - 2, 1))
        undefined = {"n": len(part), "note": "Undefined: confidence does not vary"}
        yield "cohens_d", stratum, _scaled(row, float(pooled).__rtruediv__) if pooled else undefined


def _agreement(reads: pd.DataFrame, resampler: Resampler) -> Results:
    for stratum, part in _strata(reads, "task"):
        for analysis, condition, row in agreement(part, resampler):
            yield analysis, _arm(stratum, condition), row


def _outcomes(reads: pd.DataFrame) -> Results:
    """Each assisted read beside the same reader's unassisted read of the case."""
    alone = reads.loc[~reads["assisted"], ["reader", "case", "correct"]]
    shown = reads[reads["assisted"]].dropna(subset="ai_prediction")
    for stratum, pairs in _strata(
        shown.merge(alone, on=["reader", "case"], suffixes=("", "_alone")), "task", "experience"
    ):
        before, after = pairs["correct_alone"] == 1, pairs["correct"] == 1
        model, followed = pairs["ai_prediction"] == pairs["truth"], pairs["ai_prediction"] == pairs["diagnosis"]
        classes = {
            "improved": ~before & after,
            "confirmed": model & before & after,
            "resilient": ~model & before & after,
            "failed": ~after,
            "missed_opportunity": model & ~before & ~after,
            "accuracy_loss": before & ~after,
            "both_failed": ~model & ~before & ~after,
            "strict_harm": ~model & before & followed,
            "model_wrong": ~model,
        }
        for name, flags in classes.items():
            yield name, stratum, share(flags, pairs)
        yield "adoption_when_wrong", stratum, share(followed[~model], pairs[~model])
