"""Ridge regression for any kind of task, with a score for every patient from a fit that left that patient out.

Those held-out scores choose the penalty, calibrate the model and weigh it against others, so no row is set aside.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.tasks.registry import AnyTask

# As multiples of the features' total sum of squares.
_PENALTIES = np.logspace(-5, 0.5, 12)
# The weight of a score is held above 0, so that chance cannot turn a faint model the wrong way round.
_LEAST_WEIGHT, _WEIGHT_PRIOR_SD = 0.05, 10.0


@dataclass(frozen=True)
class LinearFit:
    """Scores are `features @ weight + bias`, [N, K]. `held_out` are those of the rows that it was fitted on."""

    weight: np.ndarray
    bias: np.ndarray
    held_out: np.ndarray

    def rescaled(self, factor: float, offset: np.ndarray | float = 0.0) -> "LinearFit":
        return LinearFit(self.weight * factor, self.bias * factor + offset, self.held_out * factor + offset)


def softened_gain(features: np.ndarray) -> np.ndarray:
    """Return one over each column's spread, with the typical variance added so that a quiet one is not blown up."""
    variance = features.var(axis=0)
    return 1 / np.sqrt(variance + variance.mean() + 1e-12)


def ridge(features: np.ndarray, targets: np.ndarray, patient: np.ndarray, gain: np.ndarray | float = 1.0) -> LinearFit:
    """Fit `targets` [N, K] on `features` [N, D] times `gain`. `patient` [N] numbers the patients from 0.

    The result is a mean over penalties, each weighted by how well it predicts patients who are left out. Its scores
    lack the targets' mean: leaving a patient out moves that away from their own target, which would look like signal.
    """
    centre = features.mean(axis=0)
    left, singular, right = np.linalg.svd((features - centre) * gain, full_matrices=False)
    targets, count = targets - targets.mean(axis=0), len(targets)
    if not singular.any() or not targets.any() or not patient.any():
        return LinearFit(np.zeros((len(centre), targets.shape[1])), np.zeros(targets.shape[1]), np.zeros_like(targets))
    penalties = _PENALTIES[:, None] * (singular**2).sum()
    shrinkage, projected = singular**2 / (singular**2 + penalties), left.T @ targets
    errors = _held_out_errors(left, shrinkage, targets - left @ (shrinkage[:, :, None] * projected), patient)
    # Each is as likely as a normal model of its errors says.
    shares = special.softmax(-(patient.max() + 1) / 2 * np.log((errors**2).sum(axis=(1, 2)) + 1e-300))

    weight = right.T @ ((shares @ (singular / (singular**2 + penalties)))[:, None] * projected)
    weight *= np.reshape(gain, (-1, 1))
    own_sums = np.column_stack([np.bincount(patient, column) for column in targets.T])
    others_mean = (-own_sums / (count - np.bincount(patient))[:, None])[patient]
    return LinearFit(weight, -centre @ weight, targets - np.tensordot(shares, errors, 1) - others_mean)


def _held_out_errors(left: np.ndarray, shrinkage: np.ndarray, residuals: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """Turn residuals [penalties, N, K] into the errors of fits without each patient: (I - H) \\ r, on their rows."""
    errors, sizes = np.empty_like(residuals), np.bincount(patient)[patient]
    for size in np.unique(sizes):
        alike = np.flatnonzero(sizes == size)
        rows = alike[np.argsort(patient[alike], kind="stable")].reshape(-1, size)
        for index, shrunk in enumerate(shrinkage):
            leverage = (left[rows] * shrunk) @ left[rows].mT + 1 / len(patient)
            errors[index, rows] = np.linalg.solve(np.eye(size) - leverage, residuals[index, rows])
    return errors


def fit_weights(
    task: AnyTask, truth: Predictions, parts: np.ndarray, expected: float, sd: np.ndarray | float, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit weights [P] and an offset [K] for held-out scores `parts` [P, N, K], by the task's likelihood.

    Each weight has a normal prior of mean `expected`, and is at least `least`.
    """
    count, targets = len(parts), task.linear_targets(truth)
    means, unit = parts.mean(axis=1), targets.std() if task.is_scaled else 1.0
    start = targets.mean(axis=0) if task.is_scaled else np.zeros(targets.shape[1])
    centred = parts - means[:, None]

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights, offset = values[:count], start + unit * values[count:]
        loss, slope = task.likelihood(truth, np.tensordot(weights, centred, 1) + offset)
        # The offset's faint prior matters only for a class that these rows lack.
        apart, spreads = np.r_[weights - expected, values[count:]], np.r_[np.broadcast_to(sd, count), 10 + 0 * start]
        gradient = np.r_[np.tensordot(centred, slope), unit * slope.sum(axis=0)]
        return loss + ((apart / spreads) ** 2).sum() / 2, gradient + apart / spreads**2

    bounds = [(least, None)] * count + [(None, None)] * len(start)
    found = optimize.minimize(objective, np.r_[np.ones(count), 0 * start], jac=True, bounds=bounds).x
    return found[:count], start + unit * found[count:] - found[:count] @ means


def calibrated(fit: LinearFit, task: AnyTask, truth: Predictions) -> LinearFit:
    """Scale and shift a fit so that its scores are the task's own, such as log odds."""
    [weight], offset = fit_weights(task, truth, fit.held_out[None], 0.0, _WEIGHT_PRIOR_SD, _LEAST_WEIGHT)
    return fit.rescaled(weight, offset)


def logistic(task: AnyTask, truth: Predictions, features: np.ndarray, fold: np.ndarray, sd: float) -> LinearFit:
    """Fit a few features by the task's likelihood, with weights of prior `sd`. Rows are held out by `fold`."""
    centre, gain = features.mean(axis=0), 1 / (features.std(axis=0) + 1e-6)
    design = np.c_[(features - centre) * gain, np.ones(len(features))]
    shape = design.shape[1], task.linear_targets(truth).shape[1]

    def fitted_on(rows: np.ndarray) -> np.ndarray:
        known = truth.rows(rows)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = task.likelihood(known, design[rows] @ flat.reshape(shape))
            return loss + flat @ flat / sd**2 / 2, (design[rows].T @ slope).ravel() + flat / sd**2

        return optimize.minimize(objective, np.zeros(np.prod(shape)), jac=True, method="L-BFGS-B").x.reshape(shape)

    held_out = np.zeros((len(features), shape[1]))
    for number in np.unique(fold):
        held_out[fold == number] = design[fold == number] @ fitted_on(fold != number)
    *slopes, offset = fitted_on(np.ones(len(features), bool))
    weight = np.array(slopes) * gain[:, None]
    return LinearFit(weight, offset - centre @ weight, held_out)


def averaged(fits: Sequence[LinearFit], task: AnyTask, truth: Predictions) -> tuple[LinearFit, np.ndarray]:
    """Average calibrated fits into one of all their features side by side. Also return each one's share.

    Shares follow the square root of the held-out likelihood. On few patients that beats fitting them.
    """
    shares = special.softmax([-task.likelihood(truth, fit.held_out)[0] / 2 for fit in fits])
    parts = [fit.rescaled(share) for fit, share in zip(fits, shares, strict=True)]
    bias, held_out = np.sum([p.bias for p in parts], axis=0), np.sum([p.held_out for p in parts], axis=0)
    return LinearFit(np.concatenate([part.weight for part in parts]), bias, held_out), shares


def fit_linear(task: AnyTask, truth: Predictions, features: np.ndarray, gain: np.ndarray | float = 1.0) -> LinearFit:
    return calibrated(ridge(features, task.linear_targets(truth), truth.cluster, gain), task, truth)
