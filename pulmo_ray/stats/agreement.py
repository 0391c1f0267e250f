"""Metrics of agreement between numbers, or between ordered classes, as functions of row weights."""

from collections.abc import Sequence

import numpy as np

from pulmo_ray.stats.metrics import Statistic, ranks_within_folds, ratio, running
from pulmo_ray.stats.predictions import OVERALL


class _Ranks:
    """Weighted mid-ranks within folds, as shares of the fold, and centred on 0."""

    def __init__(self, values: np.ndarray, fold: np.ndarray) -> None:
        rank = ranks_within_folds(values, fold)
        self._order = np.argsort(rank, kind="stable")
        sides = ("left", "right")
        self._ties = [np.searchsorted(rank[self._order], rank, side) for side in sides]  # type: ignore[call-overload]
        self._fold = [np.searchsorted(fold[self._order], fold, side) for side in sides]  # type: ignore[call-overload]

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        sums = running(weights[self._order])
        (below, up_to), (start, stop) = sums[self._ties], sums[self._fold]
        return (below + up_to - start - stop) / np.maximum(stop - start, 1e-300)


class Agreement:
    """How well predicted numbers agree with the truth.

    Any of `mae`, `r2`, `spearman`, and Lin's `concordance`. On the numbers of ordered classes, that is `kappa`.

    Spearman's ranks are within folds.
    """

    overall_is_mean = False

    def __init__(self, truth: np.ndarray, guess: np.ndarray, fold: np.ndarray, metrics: Sequence[str]) -> None:
        self.keys = [(metric, OVERALL) for metric in metrics]
        # Centring keeps the squares exact for values such as years.
        x, y = truth - np.median(truth), guess - np.median(truth)
        self._terms = np.stack([x, y, x**2, y**2, np.abs(x - y), (x - y) ** 2]).astype(float)
        self._ranks = [_Ranks(values, fold) for values in (truth, guess)] if "spearman" in metrics else []

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        x, y, xx, yy, absolute, squared = ratio(self._terms @ weights, weights.sum(axis=0))
        spread, by_chance = (np.where(value > 1e-12 * xx, value, 0) for value in (xx - x**2, xx + yy - 2 * x * y))
        values = {"mae": absolute, "r2": 1 - ratio(squared, spread), "concordance": 1 - ratio(squared, by_chance)}
        values["kappa"] = values["concordance"]
        if self._ranks:
            a, b = (ranks(weights) for ranks in self._ranks)
            ab, aa, bb = ((weights * first * second).sum(axis=0) for first, second in [(a, b), (a, a), (b, b)])
            values["spearman"] = ratio(ab, np.sqrt(aa * bb)).clip(-1, 1)
        return np.stack([values[metric] for metric, _ in self.keys])

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        return np.full(len(self.keys), weights.sum())


class Joined:
    """Several statistics as one, in order."""

    def __init__(self, parts: Sequence[Statistic]) -> None:
        self._parts = parts
        self.keys = [key for part in parts for key in part.keys]
        self.overall_is_mean = any(part.overall_is_mean for part in parts)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return np.concatenate([part(weights) for part in self._parts])

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        return np.concatenate([part.sizes(weights) for part in self._parts])
