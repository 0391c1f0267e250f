"""Tables of a classifier over its range of probabilities: ROC, calibration, net benefit, and its errors."""

from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.stats.metrics import ratio
from pulmo_ray.stats.predictions import Classified
from pulmo_ray.stats.resampling import fold_allowance, wilson

_ROC_POINTS, _LEAST_IN_A_BIN = 2000, 20


def _per_class(found: Classified) -> list[tuple[str, np.ndarray, np.ndarray]]:
    return list(zip(found.classes, found.truth.T, found.probability.T, strict=True))


def _at_least(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


def roc_curves(found: Classified) -> pd.DataFrame:
    """Each class's curve. Across folds it is the mean of the folds' own curves, and so has no thresholds."""
    folds = pd.Series(found.fold).groupby(found.fold).indices.values()
    tables = []
    for name, truth, score in _per_class(found):
        if len(folds) == 1:
            thresholds, alarms, hits = roc_points(truth, score)
        else:
            thresholds, (alarms, hits) = np.nan, _mean_roc([(truth[rows], score[rows]) for rows in folds])
        tables.append({"class": name, "threshold": thresholds, "sensitivity": hits, "specificity": 1 - alarms})
    return pd.concat(map(pd.DataFrame, tables), ignore_index=True)


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), _ROC_POINTS)).round().astype(int)]


def roc_points(truth: np.ndarray, score: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return thresholds, false and true positive rates: at every distinct score, or at 2,000 of them."""
    thresholds = np.r_[np.inf, _thinned(np.unique(score)[::-1])]
    alarms, hits = (ratio(_at_least(score[rows], thresholds), rows.sum()) for rows in (~truth, truth))
    return thresholds, alarms, hits


def _mean_roc(folds: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Average the folds' sensitivities at each specificity. Weighted by pairs, the area is the AUC within folds."""
    folds = [(truth, score) for truth, score in folds if truth.any() and not truth.all()]
    if not folds:
        return np.full(1, np.nan), np.full(1, np.nan)
    curves = [roc_points(truth, score)[1:] for truth, score in folds]
    alarms = np.repeat(_thinned(np.unique(np.concatenate([own for own, _ in curves]).round(12))), 2)
    # A curve may rise straight up, so each is read just before and just after every point.
    beside = alarms + np.tile([-1e-10, 1e-10], len(alarms) // 2)
    pairs = [truth.sum() * (~truth).sum() for truth, _ in folds]
    return alarms, np.average([np.interp(beside, *curve) for curve in curves], axis=0, weights=pairs).round(8)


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
