"""Test a difference by exchanging two models' predictions within patients."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base.predictions import Classified, Predictions, Survival, concatenate
from pulmo_ray.stats.delong import placements, with_mean
from pulmo_ray.stats.metrics import Statistic, statistic_of
from pulmo_ray.stats.resampling import (
    Resampler,
    permutation_p,
)


def _ranked(found: Predictions, fold: np.ndarray) -> Predictions:
    """Scores as ranks within `fold`: two models' scores can be exchanged only on a common scale."""
    if isinstance(found, Survival):
        return replace(found, fold=fold, risk=pd.Series(found.risk).groupby(fold).rank().to_numpy())
    assert isinstance(found, Classified)
    ranks = pd.DataFrame(found.probability).groupby(fold).rank().to_numpy()
    return replace(found, fold=fold, probability=ranks / len(found))


def _stacked(a: Predictions, b: Predictions) -> Predictions:
    if isinstance(a, Classified) and isinstance(b, Classified):
        a, b = replace(a, call=a.called), replace(b, call=b.called)
    return concatenate([a, b])


def exchanged(statistic: Statistic, kept: np.ndarray) -> np.ndarray:
    """The difference after swapping rows that are not `kept`, from a statistic of one side stacked on the other."""
    return statistic(np.concatenate([kept, 1 - kept])) - statistic(np.concatenate([1 - kept, kept]))


def _exchanged_auc(gains: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return 2 * gains @ kept - gains.sum(axis=1, keepdims=True)


def permutation_test(a: Predictions, b: Predictions, metric: str, resampler: Resampler, allowance: float) -> np.ndarray:
    # Where the two models have different folds, a pair counts if it is within a fold of both.
    fold = np.unique(a.fold * (b.fold.max() + 1) + b.fold, return_inverse=True)[1]
    both = _stacked(_ranked(a, fold), _ranked(b, fold)) if metric in ("auc", "c_index") else _stacked(a, b)
    if metric == "auc":  # This difference is linear in the swaps (Bandos, Rockette and Gur 2005).
        assert isinstance(both, Classified)
        ours, theirs = np.split(placements(both)[0], 2)
        measure = partial(_exchanged_auc, 2 * with_mean(ours - theirs).T)
    else:
        measure = partial(exchanged, statistic_of(both, [metric]))
    return permutation_p(measure(np.ones((len(a), 1)))[:, 0], resampler.permute(measure, a.cluster), allowance)
