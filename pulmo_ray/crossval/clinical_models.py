"""Linear models of a table's columns, and their combination with a model of images."""

import numpy as np
from scipy import optimize

from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.tasks.registry import task_of


def linear_scores(truth: Predictions, columns: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Return the scores [N, K] of a ridge model of `columns` [N, D], fitted on the rows `fitted`."""
    task = task_of(truth)
    design, known = np.c_[np.ones(len(columns)), columns], truth.rows(fitted)
    shape = design.shape[1], task.as_scores(task.outputs_of(truth)).shape[1]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = task.likelihood(known, design[fitted] @ flat.reshape(shape))
        penalised = flat * (np.arange(len(flat)) >= shape[1])
        return loss + penalised @ penalised / 2, (design[fitted].T @ slope).ravel() + penalised

    return design @ optimize.minimize(objective, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B").x.reshape(shape)


def blend(truth: Predictions, parts: np.ndarray) -> np.ndarray:
    """Fit weights [P] for scores `parts` [P, N, K] that were not fitted on these rows. They are shrunk towards 1."""

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = task_of(truth).likelihood(truth, np.tensordot(weights, parts, 1))
        return loss + 2 * ((weights - 1) ** 2).sum(), np.tensordot(parts, slope) + 4 * (weights - 1)

    return optimize.minimize(objective, np.ones(len(parts)), jac=True, bounds=[(0, None)] * len(parts)).x
