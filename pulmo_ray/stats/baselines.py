"""What a model of images must beat: linear models of a table's columns, and its own score within sites."""

from dataclasses import replace

import numpy as np
from scipy import optimize, special

from pulmo_ray.base.predictions import Classified, Predictions, Survival
from pulmo_ray.stats.metrics import Statistic, statistic_of


def _loss(truth: Predictions, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """The multinomial likelihood, or Cox's with Breslow's ties; and its gradient in `scores` [N, C]."""
    if isinstance(truth, Classified):
        logs = special.log_softmax(scores, axis=1)
        return -logs[truth.truth].sum(), np.exp(logs) - truth.truth
    assert isinstance(truth, Survival)
    score, moment = scores[:, 0] - scores.max(), np.unique(truth.time, return_inverse=True)[1]
    at_risk = np.bincount(moment, np.exp(score))[::-1].cumsum()[::-1]
    hazard = (np.bincount(moment, truth.event) / at_risk).cumsum()[moment]
    return (np.log(at_risk[moment]) - score)[truth.event].sum(), (np.exp(score) * hazard - truth.event)[:, None]


def linear_scores(truth: Predictions, columns: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Logits or log hazards [N, C] from a ridge model of `columns` [N, D], fitted on the rows `fitted`."""
    design, known = np.c_[np.ones(len(columns)), columns], truth.rows(fitted)
    shape = design.shape[1], len(truth.classes) if isinstance(truth, Classified) else 1

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = _loss(known, design[fitted] @ flat.reshape(shape))
        penalised = flat * (np.arange(len(flat)) >= shape[1])
        return loss + penalised @ penalised / 2, (design[fitted].T @ slope).ravel() + penalised

    return design @ optimize.minimize(objective, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B").x.reshape(shape)


def blend(truth: Predictions, parts: np.ndarray) -> np.ndarray:
    """Weights [P] for scores `parts` [P, N, C] that were not fitted on these rows. They are shrunk towards 1."""

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = _loss(truth, np.tensordot(weights, parts, 1))
        return loss + 2 * ((weights - 1) ** 2).sum(), np.tensordot(parts, slope) + 4 * (weights - 1)

    return optimize.minimize(objective, np.ones(len(parts)), jac=True, bounds=[(0, None)] * len(parts)).x


def as_scores(outputs: np.ndarray) -> np.ndarray:
    """From probabilities [N, C], or risks [N]."""
    return np.log(outputs.clip(1e-6)) if outputs.ndim == 2 else outputs[:, None]


def as_outputs(scores: np.ndarray) -> np.ndarray:
    return special.softmax(scores, axis=1) if scores.shape[1] > 1 else scores[:, 0]


def within(found: Predictions, groups: np.ndarray) -> Statistic:
    """The headline score on pairs of one fold and group, to which knowing the group adds nothing.

    `groups` count from 0.
    """
    strata = np.unique(found.fold * (groups.max() + 1) + groups, return_inverse=True)[1]
    return statistic_of(replace(found, fold=strata), ["auc"])
