"""What a model of images must beat: linear models of a table's columns, and its own score within sites."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import optimize, special

from pulmo_ray.base.predictions import OVERALL, Classified, Predictions, Survival
from pulmo_ray.stats.metrics import Concordance, Ranking, Statistic, auc_size, ratio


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


class _WithinAuc:
    """Macro AUC over the pairs of cases that are of one group."""

    def __init__(self, found: Classified, groups: np.ndarray) -> None:
        self.keys = [("auc", OVERALL)]
        members = pd.Series(groups).groupby(groups).indices.values()
        self._rankings = [
            [(rows, Ranking(truth[rows], score[rows])) for rows in members if 0 < truth[rows].sum() < len(rows)]
            for truth, score in zip(found.truth.T, found.probability.T, strict=True)
        ]

    def _sums(self, weights: np.ndarray) -> np.ndarray:
        """Per class: rightly ordered pairs, pairs, positives and negatives. [4, C, R]."""
        sums = np.zeros((4, len(self._rankings), weights.shape[1]))
        for index, rankings in enumerate(self._rankings):
            for rows, ranking in rankings:
                ours, others = (weights[rows[side]].sum(axis=0) for side in (ranking.positives, ranking.negatives))
                sums[:, index] += np.nan_to_num(ranking.auc(weights[rows])) * ours * others, ours * others, ours, others
        return sums

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        aucs = ratio(*self._sums(weights)[:2])
        return ratio(np.nansum(aucs, axis=0), np.isfinite(aucs).sum(axis=0))[None]

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        right, pairs, positives, negatives = self._sums(weights[:, None])[..., 0]
        sizes = np.minimum(auc_size(ratio(right, pairs), positives, negatives), pairs)[pairs > 0]
        return np.array([sizes.min() * max(len(sizes) - 1, 1) if len(sizes) else 0])


def within(found: Predictions, groups: np.ndarray) -> Statistic:
    """The headline score on pairs of one group, to which knowing the group adds nothing. `groups` count from 0."""
    if isinstance(found, Classified):
        return _WithinAuc(found, groups)
    assert isinstance(found, Survival)
    return Concordance(replace(found, fold=np.unique(found.fold * (groups.max() + 1) + groups, return_inverse=True)[1]))
