"""Survival at one time: the AUC of telling who has had the event by then, and calibration."""

import numpy as np
import pandas as pd

from pulmo_ray.stats.calibration import Estimate, undefined
from pulmo_ray.stats.metrics import Ranking, auc_size
from pulmo_ray.stats.predictions import OVERALL, Survival
from pulmo_ray.stats.survival import survival_curve

_MOST_BINS, _LEAST_IN_A_BIN = 5, 20


class TimeAuc:
    """Uno's cumulative/dynamic AUC, within folds. Each event is weighted by one over its chance of being seen."""

    overall_is_mean = False

    def __init__(self, found: Survival, horizon: float) -> None:
        self.keys = [("time_auc", OVERALL)]
        self._is_case, self._is_control = found.event & (found.time <= horizon), found.time > horizon
        self._rows = self._is_case | self._is_control
        self._ranking = Ranking(self._is_case[self._rows], found.risk[self._rows], found.fold[self._rows])
        # Kaplan and Meier's curve of censoring, in which an event precedes a censoring at the same time.
        moment = np.unique(found.time, return_inverse=True)[1]
        at_risk = np.bincount(moment)[::-1].cumsum()[::-1] - np.bincount(moment, found.event)
        seen = np.cumprod(1 - np.bincount(moment, ~found.event) / np.maximum(at_risk, 1))[moment]
        self._weights = np.where(self._is_case, 1 / np.maximum(seen, 1e-12), 1)[self._rows, None]

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        return self._ranking.auc(weights[self._rows] * self._weights)[0][None]

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        cases, controls = (weights[rows].sum(keepdims=True) for rows in (self._is_case, self._is_control))
        return auc_size(self(weights[:, None])[0], cases, controls)


def _observed(found: Survival, horizon: float, allowance: float) -> tuple[float, float, float]:
    """Kaplan and Meier's share with an event by the horizon, and its interval. NaN if no one is followed so long."""
    curve = survival_curve(found.time, found.event)
    passed = curve[curve["time"] <= horizon]
    if passed.empty:
        return 0.0, np.nan, np.nan
    alive, low, high = passed[["survival", "low", "high"]].iloc[-1]
    if found.time.max() < horizon and alive > 0:
        return np.nan, np.nan, np.nan
    if np.isnan(low):
        return 1 - alive, np.nan, np.nan
    # The interval is symmetric on the log-log scale, and is widened there.
    low, high = alive ** ((np.log([low, high]) / np.log(alive)) ** np.sqrt(allowance))
    return 1 - alive, 1 - high, 1 - low


def observed_expected(found: Survival, allowance: float) -> Estimate:
    assert found.horizon and found.probability is not None
    ends = np.array(_observed(found, found.horizon, allowance)) / max(found.probability.mean(), 1e-300)
    if np.isnan(ends[0]):
        return undefined("observed_expected", OVERALL, "no one is followed up to the horizon")
    return Estimate("observed_expected", OVERALL, *ends)


def horizon_calibration(found: Survival, allowance: float) -> pd.DataFrame:
    """Tabulate the observed share of events in up to five equal groups of risk, beside any predicted share."""
    assert found.horizon
    if found.probability is None:
        place = pd.Series(found.risk).groupby(found.fold).rank(pct=True).to_numpy()
    else:
        place = pd.Series(found.probability).rank(pct=True).to_numpy()
    bins = np.ceil(place * np.clip(len(found) // _LEAST_IN_A_BIN, 2, _MOST_BINS)).astype(int)
    rows = []
    for number in np.unique(bins):
        own = found.rows(bins == number)
        predicted = np.nan if own.probability is None else own.probability.mean()
        rows.append((found.horizon, number, len(own), predicted, *_observed(own, found.horizon, allowance)))
    return pd.DataFrame(rows, columns=["horizon", "risk_group", "n", "predicted", "observed", "low", "high"])
