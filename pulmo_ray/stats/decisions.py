"""Thresholds for decision rules.

Each fold's model has a scale of its own, so each gets its own rule, from rows that it never tests. The ensemble's
output is the mean of the folds' outputs, and so its threshold is the mean of their thresholds.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit, ndtr

from pulmo_ray.base.records import DecisionRule
from pulmo_ray.stats.operating import triage
from pulmo_ray.stats.predictions import Classified

REVIEW = "review"
_CANDIDATES = 201


def _log_odds(probability: np.ndarray | float) -> np.ndarray:
    return logit(np.clip(probability, 1e-15, 1 - 1e-15))


def smoothed_youden(is_class: np.ndarray, probability: np.ndarray) -> float:
    """Find the threshold with the best sensitivity + specificity, once each score is blurred by a normal kernel.

    On a few validation patients the plain maximum jumps from case to case. This one lies between the classes' means.
    """
    if is_class.all() or not is_class.any():
        return 0.5
    scores = _log_odds(probability)
    ours, others = scores[is_class], scores[~is_class]
    spread = np.sqrt((ours.var() * len(ours) + others.var() * len(others)) / len(scores))
    width = spread * len(scores) ** -0.2 + 1e-9
    candidates = np.linspace(others.mean(), ours.mean(), _CANDIDATES)
    gain = np.array([ndtr((ours - at) / width).mean() - ndtr((others - at) / width).mean() for at in candidates])
    if ours.mean() < others.mean():  # The model is the wrong way round here, and is cut where it separates most.
        gain = -gain
    return float(expit(np.median(candidates[gain >= gain.max() - 1e-9])))


def ensemble_rule(folds: Sequence[DecisionRule]) -> DecisionRule:
    thresholds = {name: float(np.mean([rule.thresholds[name] for rule in folds])) for name in folds[0].thresholds}
    names = ("risk_offset", "log_hazard", "risk_slope")
    means = {name: float(np.mean([getattr(rule, name) for rule in folds])) for name in names}
    return DecisionRule(thresholds=thresholds, horizon=folds[0].horizon, **means)


def fit_triage(validation: Classified, ppv: float) -> dict[str, float]:
    """Find, for each class, the probability from which the mean of these folds' models surely meets a PPV.

    The folds' rows are pooled as margins over each fold's own Youden threshold, in log odds. The margin that meets
    the bar is then added to the mean of those thresholds.
    """
    folds, fold_of = np.unique(validation.fold, return_inverse=True)
    centres = np.empty((len(folds), len(validation.classes)))
    for fold, index in np.ndindex(centres.shape):
        rows = fold_of == fold
        centres[fold, index] = smoothed_youden(validation.label[rows] == index, validation.probability[rows, index])
    margins = replace(validation, probability=_log_odds(validation.probability) - _log_odds(centres)[fold_of])
    least = triage(margins, {"ppv": ppv})["threshold"].to_numpy(float)
    thresholds = expit(_log_odds(centres.mean(axis=0)) + least)
    return {name: float(at) for name, at in zip(validation.classes, thresholds, strict=True) if np.isfinite(at)}


def likeliest_reaching(classes: tuple[str, ...], probability: np.ndarray, thresholds: dict[str, float]) -> np.ndarray:
    """Each row's likeliest class among those that reach their thresholds, or -1."""
    reached = probability >= [thresholds.get(name, np.inf) for name in classes]
    return np.where(reached.any(axis=1), np.where(reached, probability, -1).argmax(axis=1), -1)


def triage_calls(classes: tuple[str, ...], probability: np.ndarray, rule: DecisionRule) -> np.ndarray:
    return np.array([*classes, REVIEW], object)[likeliest_reaching(classes, probability, rule.triage)]
