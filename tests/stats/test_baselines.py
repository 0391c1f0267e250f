import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from statsmodels.duration.hazard_regression import PHReg

from pulmo_ray.crossval.clinical_models import blend, linear_scores
from pulmo_ray.evaluation.metrics import headline_estimate
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.tasks.registry import task_of
from tests.support import classified, random_classified, survival


def test_the_clinical_model_is_scikit_learns():
    rng = np.random.default_rng(0)
    truth = random_classified(rng, 90)
    columns, fitted = rng.normal(size=(90, 4)) + truth.label[:, None] * [1, 0, -1, 0], np.arange(60)
    expected = LogisticRegression(tol=1e-9).fit(columns[fitted], truth.label[fitted]).predict_proba(columns)
    np.testing.assert_allclose(task_of(truth).as_outputs(linear_scores(truth, columns, fitted)), expected, atol=1e-3)


def test_its_survival_form_is_at_the_optimum_of_statsmodels_likelihood():
    rng = np.random.default_rng(0)
    columns, event = rng.normal(size=(80, 2)), rng.random(80) < 0.7
    time = np.ceil(5 * rng.exponential(np.exp(-columns[:, 0])))
    risk = linear_scores(survival(time, event, np.zeros(80)), columns, np.arange(80))[:, 0]
    slopes = np.linalg.lstsq(np.c_[columns, np.ones(80)], risk)[0][:2]
    np.testing.assert_allclose(PHReg(time, columns, event).score(slopes), slopes, atol=5e-3)


def test_a_blend_drops_a_score_that_is_noise():
    rng = np.random.default_rng(0)
    truth = random_classified(rng, 2000, skill=1)
    weights = blend(truth, np.stack([np.log(truth.probability), rng.normal(size=(2000, 3))]))
    np.testing.assert_allclose(weights, [1, 0], atol=0.1)


def test_within_sites_only_pairs_of_one_site_count():
    rng = np.random.default_rng(0)
    site = rng.integers(3, size=300)
    label, score = rng.random(300) < 0.1 + 0.4 * site, (site + rng.random(300)) / 3
    pairs = (site[:, None] == site) & label[:, None] & ~label
    assert headline_estimate(classified(label, score), Resampler(100), site)[0] == pytest.approx(
        (score[:, None] > score)[pairs].mean()
    )
    time = rng.exponential(3.0 - site)
    pairs = (site[:, None] == site) & label[:, None] & (time[:, None] < time)
    assert headline_estimate(survival(time, label, score), Resampler(100), site)[0] == pytest.approx(
        (score[:, None] > score)[pairs].mean()
    )
