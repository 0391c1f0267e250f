"""An AUC as a sum over rows, and from that its variance."""

import numpy as np

from pulmo_ray.base.predictions import Classified
from pulmo_ray.stats.metrics import ratio


def _share_below(reference: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Ties count half."""
    ordered = np.sort(reference)
    doubled = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ratio(doubled, np.array(2 * len(ordered)))


def placements(truth: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Each row's share of the other kind's rows that it is rightly ordered against, over the count of its own kind.

    `truth` and `score` are [N, C]. Either kind's rows sum to the AUC.
    """
    shares = np.full(score.shape, np.nan)
    for column, (positive, values) in enumerate(zip(truth.T, score.T, strict=True)):
        if positive.any() and not positive.all():
            shares[positive, column] = _share_below(values[~positive], values[positive]) / positive.sum()
            shares[~positive, column] = (1 - _share_below(values[positive], values[~positive])) / (~positive).sum()
    return shares


def with_mean(columns: np.ndarray) -> np.ndarray:
    return np.column_stack([columns, ratio(np.nansum(columns, axis=1), np.isfinite(columns).sum(axis=1))])


def delong_variance(a: Classified, b: Classified) -> np.ndarray:
    """Of the difference in each class's AUC, and in their mean (DeLong, DeLong and Clarke-Pearson 1988)."""
    truth = a.truth
    parts = placements(truth, a.probability) - placements(truth, b.probability)
    for side in (truth, ~truth):
        count = side.sum(axis=0)
        centred = parts - ratio((parts * side).sum(axis=0), count)
        parts = np.where(side, centred * np.sqrt(count / np.maximum(count - 1, 1)), parts)
    return (with_mean(parts) ** 2).sum(axis=0)
