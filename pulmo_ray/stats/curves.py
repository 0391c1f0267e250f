"""Tables of a classifier over its range of probabilities: ROC, calibration, net benefit, and its errors."""

import numpy as np
import pandas as pd

from pulmo_ray.base.predictions import Classified
from pulmo_ray.stats.metrics import ratio
from pulmo_ray.stats.resampling import fold_allowance, wilson

_ROC_POINTS, _LEAST_IN_A_BIN = 2000, 20


def _per_class(found: Classified) -> list[tuple[str, np.ndarray, np.ndarray]]:
    return list(zip(found.classes, found.truth.T, found.probability.T, strict=True))


def _at_least(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


def roc_curves(found: Classified) -> pd.DataFrame:
    """At every distinct probability, or at 2,000 of them."""
    tables = []
    for name, truth, score in _per_class(found):
        levels = np.unique(score)[::-1]
        chosen = np.linspace(0, len(levels) - 1, min(len(levels), _ROC_POINTS)).round().astype(int)
        thresholds = np.r_[np.inf, levels[chosen]]
        hits, alarms = (ratio(_at_least(score[rows], thresholds), rows.sum()) for rows in (truth, ~truth))
        tables.append({"class": name, "threshold": thresholds, "sensitivity": hits, "specificity": 1 - alarms})
    return pd.concat(map(pd.DataFrame, tables), ignore_index=True)


def decision_curves(found: Classified) -> pd.DataFrame:
    """Net benefit (Vickers and Elkin 2006) of acting on cases at or above each threshold."""
    thresholds = np.arange(1, 100) / 100
    odds, tables = thresholds / (1 - thresholds), []
    for name, truth, score in _per_class(found):
        benefit = (_at_least(score[truth], thresholds) - odds * _at_least(score[~truth], thresholds)) / len(found)
        treat_all = truth.mean() - odds * (1 - truth.mean())
        tables.append({"class": name, "threshold": thresholds, "net_benefit": benefit, "treat_all": treat_all})
    return pd.concat(map(pd.DataFrame, tables), ignore_index=True)


def _bins(score: np.ndarray) -> np.ndarray:
    """Tenths of probability, with sparse ones joined to their neighbours."""
    tenth = np.minimum((score * 10).astype(int), 9)
    least, joined, held = min(_LEAST_IN_A_BIN, len(score) // 4), np.zeros(10, int), 0
    counts = np.bincount(tenth, minlength=10)
    for index in range(1, 10):
        held += counts[index - 1]
        if held >= least and counts[index:].sum() >= least:
            joined[index:], held = index, 0
    return joined[tenth]


def calibration(found: Classified) -> pd.DataFrame:
    """Mean probability against observed share. A patient's rows in a bin count as one for the interval."""
    tables = []
    for name, truth, score in _per_class(found):
        rows = pd.DataFrame({"bin": _bins(score), "predicted": score, "observed": truth, "patient": found.cluster})
        table = rows.groupby("bin")[["predicted", "observed"]].mean()
        counts = rows.groupby(["bin", "patient"]).size()
        table["n"] = counts.groupby("bin").sum()
        size = table["n"] ** 2 / (counts**2).groupby("bin").sum() / fold_allowance(found.folds)
        table["low"], table["high"] = wilson(table["observed"].to_numpy(), size.to_numpy())
        tables.append(table.assign(**{"class": name}))
    return pd.concat(tables, ignore_index=True)[["class", "predicted", "observed", "low", "high", "n"]]


def confusion(found: Classified, calls: np.ndarray) -> pd.DataFrame:
    counts = found.truth.T.astype(float) @ calls
    index = pd.MultiIndex.from_product([found.classes] * 2, names=["label", "call"])
    return pd.DataFrame({"count": counts.ravel().astype(int)}, index).reset_index()


def errors(found: Classified, calls: np.ndarray) -> pd.DataFrame:
    truth = found.truth
    kinds = {
        "true_positives": truth & calls,
        "false_positives": ~truth & calls,
        "false_negatives": truth & ~calls,
        "true_negatives": ~truth & ~calls,
    }
    return pd.DataFrame({"class": found.classes} | {name: rows.sum(axis=0) for name, rows in kinds.items()})
