"""Metrics as functions of row weights: sort once, and a resample is then a column of weights."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pulmo_ray.stats.predictions import OVERALL, Classified, Survival

RATES = ("sensitivity", "specificity", "ppv", "npv")
CLASS_METRICS = ("auc", "accuracy", *RATES, "f1", "brier", "auprc")
# These are not shares of rows, and may vary far less than a share would.
CORRELATIONS = ("kappa", "spearman", "concordance")
UNBOUNDED = ("mae", "r2")
SMOOTH = ("brier", "fleiss_kappa", *CORRELATIONS, *UNBOUNDED)
_NAMES = {
    **{name: name.upper() for name in ("auc", "auprc", "ppv", "npv", "f1", "mae")},
    "c_index": "C-index",
    "r2": "R²",
    "observed_expected": "Observed / expected",
    "hazard_ratio": "Hazard ratio, high against low risk",
    "hazard_ratio_adjusted": "Hazard ratio, high against low risk, adjusted",
    "hazard_ratio_per_sd": "Hazard ratio per SD of risk",
    "hazard_ratio_per_sd_adjusted": "Hazard ratio per SD of risk, adjusted",
    "time_auc": "AUC at the horizon",
}
WHY_UNDEFINED = {
    "auc": "needs cases of the class and of another, in one fold",
    "auprc": "no case is of the class",
    "time_auc": "needs an event by the horizon, and a patient followed beyond it, in one fold",
    "sensitivity": "no case is of the class",
    "specificity": "every case is of the class",
    "ppv": "no case is called as the class",
    "npv": "every case is called as the class",
    "f1": "no case is of the class, or called as it",
    "c_index": "no pair of cases in one fold has outcomes that can be put in order",
    "kappa": "every label and every call is of one class",
    "spearman": "the labels or the predictions are all the same within each fold",
    "r2": "the labels are all the same",
    "concordance": "the labels and the predictions are all one number",
}


class Statistic(Protocol):
    """Quantities, each with a key of metric and class. `overall` may be a mean over classes."""

    keys: list[tuple[str, str]]
    overall_is_mean: bool

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Weights [N, R] to values [K, R]; NaN where undefined."""

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        """For weights [N], how many coin tosses would measure each quantity as well as independent rows do."""


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(denominator > 0, numerator / denominator, np.nan)


def running(weights: np.ndarray) -> np.ndarray:
    """Sums of the first 0, 1, ... N rows."""
    sums = np.zeros((len(weights) + 1, *weights.shape[1:]))
    np.cumsum(weights, axis=0, out=sums[1:])
    return sums


def auc_size(auc: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """AUC (1 - AUC) over its variance, in Newcombe's (2006) form of Hanley and McNeil's."""
    spread = (1 - auc) / (2 - auc) + auc / (1 + auc)
    return positives * negatives / (1 + np.maximum((positives + negatives) / 2 - 1, 0) * spread)


def ranks_within_folds(score: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """Whole numbers in the order of the fold and then of the score. Ties stay ties."""
    return fold * len(score) + np.unique(score, return_inverse=True)[1]


class Ranking:
    """One class against the rest, in order of fold and score. Only pairs within a fold are compared."""

    def __init__(self, positive: np.ndarray, score: np.ndarray, fold: np.ndarray) -> None:
        rank = ranks_within_folds(score, fold)
        order = np.argsort(rank, kind="stable")
        self.positives, self.negatives = order[positive[order]], order[~positive[order]]
        self.scores = score[self.positives]
        self._below = np.searchsorted(rank[self.negatives], rank[self.positives], "left")
        self._up_to = np.searchsorted(rank[self.negatives], rank[self.positives], "right")
        self._tied_from = np.searchsorted(rank[self.positives], rank[self.positives])
        # For each fold that has positives: where they start, and where its negatives start and stop.
        folds, self._firsts = np.unique(fold[self.positives], return_index=True)
        self._starts = np.searchsorted(fold[self.negatives], folds, "left")
        self._stops = np.searchsorted(fold[self.negatives], folds, "right")

    def auc(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the AUC [R], and the weight of the pairs that it is over."""
        positives, negatives = weights[self.positives], running(weights[self.negatives])
        by_fold = np.add.reduceat(positives, self._firsts, axis=0)
        doubled = np.einsum("nr,nr->r", positives, negatives[self._below] + negatives[self._up_to])
        doubled -= 2 * (by_fold * negatives[self._starts]).sum(axis=0)
        pairs = (by_fold * (negatives[self._stops] - negatives[self._starts])).sum(axis=0)
        return ratio(doubled, 2 * pairs), pairs

    def average_precision(self, weights: np.ndarray) -> np.ndarray:
        """Return the mean [R], over the positives, of the PPV within their fold from their own score up."""
        own = weights[self.positives]
        positives, negatives = running(own), running(weights[self.negatives])
        lengths = np.diff(np.r_[self._firsts, len(self.positives)])
        true = positives[np.repeat(self._firsts + lengths, lengths)] - positives[self._tied_from]
        false = negatives[np.repeat(self._stops, lengths)] - negatives[self._below]
        return ratio((own * true / np.maximum(true + false, 1e-300)).sum(axis=0), positives[-1])

    def youden(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The highest threshold with the best sensitivity + specificity, and its true and false positives.

        It is for a ranking of one fold.
        """
        if not len(self.positives) or not len(self.negatives):
            return (np.full(weights.shape[1], np.nan),) * 3
        positives, negatives = running(weights[self.positives]), running(weights[self.negatives])
        true = (positives[-1] - positives[np.searchsorted(self.scores, self.scores)])[::-1]
        false = (negatives[-1] - negatives[self._below])[::-1]
        best = np.argmax(true * negatives[-1] - false * positives[-1], axis=0), np.arange(weights.shape[1])
        defined = np.where(positives[-1] * negatives[-1] > 0, 1, np.nan)
        return self.scores[::-1][best[0]] * defined, true[best] * defined, false[best] * defined


def rankings_of(found: Classified) -> list[Ranking]:
    return [Ranking(truth, score, found.fold) for truth, score in zip(found.truth.T, found.probability.T, strict=True)]


class ClassMetrics:
    """Each metric for each class against the rest, and then `overall`.

    `overall` is the positive class of two, or the mean of the defined classes of more. For accuracy it is the plain
    share of right calls.

    Without `calls` [N, C], each class is called at its Youden threshold, fitted anew to every column of weights.
    """

    def __init__(self, found: Classified, calls: np.ndarray | None, metrics: Sequence[str] = CLASS_METRICS) -> None:
        self.keys = [(metric, name) for metric in metrics for name in (*found.classes, OVERALL)]
        self._metrics, self._positive, truth = metrics, found.positive_index, found.truth
        self.overall_is_mean = self._positive is None
        self._truth = truth.T.astype(float)
        self._errors = (found.probability - truth).T ** 2
        self._called = (
            None if calls is None else np.concatenate([truth & calls, ~truth & calls], axis=1).T.astype(float)
        )
        ranked = calls is None or "auc" in metrics or "auprc" in metrics
        self._rankings = rankings_of(found.pooled() if calls is None else found) if ranked else []
        self._whole = self._per_class(np.ones((len(found), 1)))[0]

    def _per_class(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values and sizes, each [M, C, R]."""
        positives = self._truth @ weights
        total = np.broadcast_to(weights.sum(axis=0), positives.shape)
        if self._called is None:
            _, tp, fp = np.stack([ranking.youden(weights) for ranking in self._rankings], axis=1)
        else:
            tp, fp = np.split(self._called @ weights, 2)
        fn, tn = positives - tp, total - positives - fp
        fractions = {
            "accuracy": (tp + tn, total),
            "sensitivity": (tp, tp + fn),
            "specificity": (tn, tn + fp),
            "ppv": (tp, tp + fp),
            "npv": (tn, tn + fn),
            "f1": (2 * tp, 2 * tp + fp + fn),
        }
        found = {name: (ratio(*parts), parts[1]) for name, parts in fractions.items() if name in self._metrics}
        if "auc" in self._metrics:
            auc, pairs = np.stack([ranking.auc(weights) for ranking in self._rankings], axis=1)
            found["auc"] = auc, np.minimum(auc_size(auc, positives, total - positives), pairs)
        if "auprc" in self._metrics:
            found["auprc"] = np.stack([ranking.average_precision(weights) for ranking in self._rankings]), positives
        if "brier" in self._metrics:
            found["brier"] = ratio(self._errors @ weights, total), total
        values, sizes = np.stack([found[name] for name in self._metrics], axis=1)
        return values, sizes

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        values = self._per_class(weights)[0]
        overall = self._mean(values) if self._positive is None else values[:, self._positive]
        return np.concatenate([values, overall[:, None]], axis=1).reshape(len(self.keys), -1)

    def _mean(self, values: np.ndarray) -> np.ndarray:
        # A rare class that a resample misses keeps its value, so that the mean is always over the same classes.
        kept = np.where(np.isnan(values), self._whole, values)
        defined = ~np.isnan(self._whole)
        overall = ratio(np.where(defined, kept, 0).sum(axis=1), defined.sum(axis=1))
        overall[np.isnan(values).all(axis=1)] = np.nan
        if "accuracy" in self._metrics:  # A wrong call is an error for two classes.
            row = self._metrics.index("accuracy")
            overall[row] = 1 - (1 - values[row]).sum(axis=0) / 2
        return overall

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        sizes = self._per_class(weights[:, None])[1][..., 0]
        if self._positive is not None:
            return np.column_stack([sizes, sizes[:, self._positive]]).ravel()
        overall = []
        for metric, row, whole in zip(self._metrics, sizes, self._whole[..., 0], strict=True):
            known = row[~np.isnan(whole) & (row > 0)]
            # In a mean, the rarest class can hide the most errors.
            free = 1 if metric in ("accuracy", "brier") else max(len(known) - (metric in ("auc", "f1")), 1)
            at_limit = np.isin(whole[~np.isnan(whole)], (0, 1)).all()
            overall.append(free * (known.min() if at_limit else 1 / np.mean(1 / known)) if len(known) else 0)
        return np.column_stack([sizes, overall]).ravel()


class Concordance:
    """Harrell's C over pairs within a fold. An event precedes a censoring at the same time; tied risks count half.

    With rows in reverse order of time, those that outlive an event are a prefix. As in a Fenwick tree, a prefix is
    a few blocks of 2^k rows; each block is sorted by risk once.
    """

    overall_is_mean = False

    def __init__(self, found: Survival) -> None:
        self.keys = [("c_index", OVERALL)]
        self._order = np.lexsort((found.event, -found.time, found.fold))
        fold, time, event, risk = (a[self._order] for a in (found.fold, found.time, found.event, found.risk))
        position = np.arange(len(fold))
        is_first = np.r_[True, (fold[1:] != fold[:-1]) | (time[1:] != time[:-1]) | (event[1:] != event[:-1])]
        self._events = np.flatnonzero(event)
        self._prefix = np.maximum.accumulate(position * is_first)[self._events]
        self._fold_start = np.searchsorted(fold, fold[self._events])
        # Earlier folds rank above every risk of this one, so they are never counted.
        rank = np.unique(ranks_within_folds(risk, fold.max() - fold), return_inverse=True)[1]
        self._levels = []
        for level in range(len(fold).bit_length()):
            asking = np.flatnonzero(self._prefix >> level & 1)
            block, keys = (self._prefix[asking] >> level) - 1, (position >> level) * len(fold) + rank
            order, sought = np.argsort(keys, kind="stable"), block * len(fold) + rank[self._events[asking]]
            ends = [np.searchsorted(keys[order], sought, side) for side in ("left", "right")]
            self._levels.append((self._order[order], self._order[self._events[asking]], block << level, *ends))

    def _pairs(self, weights: np.ndarray) -> np.ndarray:
        sums = running(weights[self._order])
        return np.einsum("nr,nr->r", weights[self._order[self._events]], sums[self._prefix] - sums[self._fold_start])

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        doubled = np.zeros(weights.shape[1])
        for rows, events, start, below, up_to in self._levels:
            sums = running(weights[rows])
            doubled += np.einsum("nr,nr->r", weights[events], sums[below] + sums[up_to] - 2 * sums[start])
        return ratio(doubled, 2 * self._pairs(weights))[None]

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        """As for an AUC between the events and all rows, and no more than there are pairs."""
        column = weights[:, None]
        events = weights[self._order[self._events]].sum(keepdims=True)
        return np.minimum(auc_size(self(column)[0], events, column.sum(axis=0)), self._pairs(column))


def calls_of(found: Classified) -> np.ndarray:
    """Mark each row's call, as bool [N, C]."""
    return found.called[:, None] == np.arange(len(found.classes))


def point(statistic: Statistic, rows: int) -> np.ndarray:
    """The values [K] on the whole sample."""
    return statistic(np.ones((rows, 1)))[:, 0]


def metric_name(metric: str) -> str:
    return _NAMES.get(metric, metric.replace("_", " ").capitalize())
