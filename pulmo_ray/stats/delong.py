"""An AUC as a sum over rows, and from that its variance."""

from functools import partial

import numpy as np

from pulmo_ray.stats.metrics import ranks_within_folds, ratio
from pulmo_ray.stats.predictions import Classified
from pulmo_ray.stats.resampling import Measure


def placements(found: Classified) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rightly ordered pairs, and all of its pairs, as shares [N, C] of the pairs within folds.

    Over the rows of a class, or over the others, the first sums to the AUC and the second to 1. Ties count half.
    """
    right, pairs = np.zeros((2, *found.probability.shape))
    for column, (positive, score) in enumerate(zip(found.truth.T, found.probability.T, strict=True)):
        rank = ranks_within_folds(score, found.fold)
        for side in (positive, ~positive):
            others = np.sort(rank[~side])
            start, stop = (np.searchsorted(others, (found.fold[side] + step) * len(rank)) for step in (0, 1))
            middle = (np.searchsorted(others, rank[side], "left") + np.searchsorted(others, rank[side], "right")) / 2
            right[side, column] = middle - start if side is positive else stop - middle
            pairs[side, column] = stop - start
    total = pairs.sum(axis=0) / 2
    return ratio(right, total), ratio(pairs, total)


def with_mean(columns: np.ndarray) -> np.ndarray:
    return np.column_stack([columns, ratio(np.nansum(columns, axis=1), np.isfinite(columns).sum(axis=1))])


def _influence(found: Classified) -> np.ndarray:
    right, pairs = placements(found)
    return right - pairs * right.sum(axis=0) / 2


def delong_variance(a: Classified, b: Classified) -> np.ndarray:
    """Estimate the variance of the difference in each class's AUC, and in their mean (DeLong et al. 1988)."""
    own_kind = np.where(a.truth, a.truth.sum(axis=0), (~a.truth).sum(axis=0))
    parts = (_influence(a) - _influence(b)) * np.sqrt(own_kind / np.maximum(own_kind - 1, 1))
    return (with_mean(parts) ** 2).sum(axis=0)


def exchanged_auc(both: Classified) -> Measure:
    """Make the difference in AUC after exchanges, from one model's rows stacked on the other's.

    It is linear in the exchanges (Bandos, Rockette and Gur 2005).
    """
    ours, theirs = np.split(placements(both)[0], 2)
    return partial(_linear_difference, 2 * with_mean(ours - theirs).T)


def _linear_difference(gains: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return 2 * gains @ kept - gains.sum(axis=1, keepdims=True)
