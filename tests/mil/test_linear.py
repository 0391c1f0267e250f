"""The ridge and its calibration, against scikit-learn, statsmodels and refitting."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from statsmodels.duration.hazard_regression import PHReg

from pulmo_ray.mil import linear
from pulmo_ray.tasks.registry import task_of
from tests.support import classified, random_classified, survival


@pytest.mark.parametrize("width", [5, 80])
def test_held_out_scores_are_those_of_refitting_without_each_patient(width, monkeypatch):
    monkeypatch.setattr(linear, "_PENALTIES", np.array([0.02]))
    rng = np.random.default_rng(0)
    features, targets, patient = rng.normal(3, 1, (40, width)), rng.normal(size=(40, 2)), rng.permutation(40) % 17
    fit, model = linear.ridge(features, targets, patient), Ridge(0.02 * 40 * features.var(axis=0).sum())
    expected = model.fit(features, targets).predict(features) - targets.mean(axis=0)
    np.testing.assert_allclose(features @ fit.weight + fit.bias, expected, atol=1e-9)
    for own in (patient == number for number in range(17)):
        expected = model.fit(features[~own], targets[~own]).predict(features[own]) - targets[~own].mean(axis=0)
        np.testing.assert_allclose(fit.held_out[own], expected, atol=1e-9)


def test_held_out_scores_of_noise_are_at_chance():
    """With the intercept left in, a strong penalty would rank them perfectly, the wrong way round."""
    scores = []
    for rng in map(np.random.default_rng, range(30)):
        truth = classified(np.arange(60) % 2, np.zeros(60))
        task = task_of(truth)
        fit = linear.fit_linear(task, truth, rng.normal(size=(60, 30)))
        scores.append(task.score(task.with_outputs(truth, task.as_outputs(fit.held_out))))
    assert 0.45 < np.mean(scores) < 0.56


def test_the_logistic_model_is_scikit_learns():
    rng = np.random.default_rng(0)
    truth = random_classified(rng, 90)
    features = rng.normal(size=(90, 4)) + truth.label[:, None] * [1, 0, -1, 0]
    design = np.c_[(features - features.mean(axis=0)) / features.std(axis=0), np.ones(90)]
    expected = LogisticRegression(C=4, fit_intercept=False, tol=1e-9).fit(design, truth.label).predict_proba(design)
    fit = linear.logistic(task_of(truth), truth, features, np.arange(90) % 3, sd=2)
    np.testing.assert_allclose(task_of(truth).as_outputs(features @ fit.weight + fit.bias), expected, atol=1e-3)


def test_weights_for_survival_are_those_of_a_cox_model():
    rng = np.random.default_rng(0)
    parts, event = rng.normal(size=(2, 80, 1)), rng.random(80) < 0.7
    time = np.ceil(5 * rng.exponential(np.exp(-parts[:, :, 0].sum(axis=0))))
    truth = survival(time, event, np.zeros(80))
    weights, _ = linear.fit_weights(task_of(truth), truth, parts, 0, 1e3, 0)
    np.testing.assert_allclose(weights, PHReg(time, parts[:, :, 0].T, event).fit().params, atol=5e-3)


def test_a_score_that_is_noise_gets_no_weight():
    rng = np.random.default_rng(0)
    truth = random_classified(rng, 2000, skill=1)
    parts = np.stack([np.log(truth.probability), rng.normal(size=(2000, 3))])
    np.testing.assert_allclose(linear.fit_weights(task_of(truth), truth, parts, 1, 0.5, 0)[0], [1, 0], atol=0.1)
