"""How well probabilities match what happened: the slope, the intercept, and observed over expected.

Intervals are Wald's, with the sandwich variance over patients.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from pulmo_ray.stats.resampling import Z

_NEWTON_STEPS, _SUREST = 50, 1e-12


class Estimate(NamedTuple):
    """A row of metrics.csv. `name` is its class."""

    metric: str
    name: str
    value: float
    low: float
    high: float
    note: str = ""


def undefined(metric: str, name: str, why: str) -> Estimate:
    return Estimate(metric, name, np.nan, np.nan, np.nan, f"Undefined: {why}")


def _logistic(event: np.ndarray, design: np.ndarray, offset: np.ndarray, patient: np.ndarray) -> tuple[float, float]:
    """Return the last coefficient of a logistic regression, and its variance."""

    def loss(weights: np.ndarray) -> float:
        return float(np.logaddexp(0, np.where(event, -1, 1) * (offset + design @ weights)).sum())

    weights = np.zeros(design.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = expit(offset + design @ weights)
        inverse = np.linalg.pinv((design.T * chance * (1 - chance)) @ design)
        step, before = inverse @ design.T @ (event - chance), loss(weights)
        while loss(weights + step) > before + 1e-9:
            step /= 2
        weights += step
        if np.abs(step).max() < 1e-9:
            break
    influence = np.bincount(patient, (event - chance) * (design @ inverse[-1]))
    # Where nearly every case is right the sandwich collapses, so the model's own variance is its floor.
    return weights[-1], max(float(influence @ influence), inverse[-1, -1])


def calibration_metrics(
    name: str, event: np.ndarray, probability: np.ndarray, patient: np.ndarray, allowance: float
) -> list[Estimate]:
    """Estimate the three measures for one class against the rest. They are ideally 1, 0 and 1."""
    metrics = ("calibration_slope", "calibration_intercept", "observed_expected")
    if event.all() or not event.any() or not probability.any():
        return [undefined(metric, name, "needs cases of the class and of another") for metric in metrics]
    odds, ones = logit(probability.clip(_SUREST, 1 - _SUREST)), np.ones((len(event), 1))

    def ends(value: float, variance: float) -> np.ndarray:
        return value + Z * np.sqrt(allowance * variance) * np.array([0, -1, 1])

    if odds[event].min() >= odds[~event].max() or odds[event].max() <= odds[~event].min():
        slope = undefined(metrics[0], name, "the probabilities do not overlap between the classes, or are all equal")
    else:
        slope = Estimate(metrics[0], name, *ends(*_logistic(event, np.c_[ones, odds], 0 * odds, patient)))
    intercept = Estimate(metrics[1], name, *ends(*_logistic(event, ones, odds, patient)))
    # The expected count is taken as fixed.
    spread = (np.bincount(patient, event - event.mean()) ** 2).sum() / event.sum() ** 2
    return [
        slope,
        intercept,
        Estimate(metrics[2], name, *np.exp(ends(np.log(event.sum() / probability.sum()), spread))),
    ]
