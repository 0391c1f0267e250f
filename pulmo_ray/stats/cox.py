"""Hazard ratios, from statsmodels' Cox regression with Efron's ties."""

import warnings

import numpy as np
import pandas as pd

from pulmo_ray.stats.resampling import Z

# A coefficient whose standard error is beyond this has run off to infinity.
_LARGEST_ERROR = 50


def _independent(design: np.ndarray) -> np.ndarray:
    """Leave out each column that a constant and the columns before it already give."""
    kept = np.ones((len(design), 1))
    for column in design.T:
        if np.linalg.matrix_rank(wider := np.c_[kept, column]) > kept.shape[1]:
            kept = wider
    return kept[:, 1:]


def hazard_ratio(
    patients: pd.DataFrame,
    term: np.ndarray,
    covariates: np.ndarray | None = None,
    strata: np.ndarray | None = None,
    allowance: float = 1.0,
) -> tuple[float, float, float]:
    """Return the hazard ratio of one unit of `term` and its 95% interval, or NaN if the events cannot tell it."""
    from statsmodels.duration.hazard_regression import PHReg

    design = _independent(np.c_[term, np.zeros((len(term), 0)) if covariates is None else covariates].astype(float))
    if np.ptp(term.astype(float)) == 0 or not patients["event"].any():
        return np.nan, np.nan, np.nan
    time, event = patients["time"].to_numpy(float), patients["event"].to_numpy(float)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            fit = PHReg(time, design, event, strata=strata, ties="efron").fit()
        except np.linalg.LinAlgError:
            return np.nan, np.nan, np.nan
        coefficient, error = fit.params[0], fit.bse[0]
    if not 0 < error < _LARGEST_ERROR:
        return np.nan, np.nan, np.nan
    value, low, high = np.exp(coefficient + Z * error * np.sqrt(allowance) * np.array([0, -1, 1]))
    return value, low, high
