"""Test a difference by exchanging two models' predictions within patients."""

from dataclasses import fields, replace
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base.predictions import Classified, Predictions, Survival
from pulmo_ray.stats.delong import placements, with_mean
from pulmo_ray.stats.metrics import Statistic, statistic_of
from pulmo_ray.stats.resampling import (
    Resampler,
    permutation_p,
)


def _ranked(found: Predictions) -> Predictions:
    """Scores as ranks: two models' scores can be exchanged only on a common scale."""
    if isinstance(found, Survival):
        return replace(found, risk=pd.Series(found.risk).groupby(found.fold).rank().to_numpy())
    assert isinstance(found, Classified)
    return replace(found, probability=pd.DataFrame(found.probability).rank().to_numpy() / len(found))


def _stacked(a: Predictions, b: Predictions) -> Predictions:
    names = [field.name for field in fields(a) if isinstance(getattr(a, field.name), np.ndarray)]
    return replace(a, **{name: np.concatenate([getattr(a, name), getattr(b, name)]) for name in names})


def exchanged(statistic: Statistic, kept: np.ndarray) -> np.ndarray:
    """The difference after swapping rows that are not `kept`, from a statistic of one side stacked on the other."""
    return statistic(np.concatenate([kept, 1 - kept])) - statistic(np.concatenate([1 - kept, kept]))


def _exchanged_auc(gains: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return 2 * gains @ kept - gains.sum(axis=1, keepdims=True)


def permutation_test(a: Predictions, b: Predictions, metric: str, resampler: Resampler, allowance: float) -> np.ndarray:
    both = _stacked(_ranked(a), _ranked(b)) if metric in ("auc", "c_index") else _stacked(a, b)
    if metric == "auc":  # This difference is linear in the swaps (Bandos, Rockette and Gur 2005).
        assert isinstance(both, Classified)
        ours, theirs = np.split(placements(both.truth, both.probability), 2)
        measure = partial(_exchanged_auc, 2 * with_mean(ours - theirs).T)
    else:
        measure = partial(exchanged, statistic_of(both, [metric]))
    return permutation_p(measure(np.ones((len(a), 1)))[:, 0], resampler.permute(measure, a.cluster), allowance)
