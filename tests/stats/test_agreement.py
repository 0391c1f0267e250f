"""Metrics of numbers and of ordered classes, against scikit-learn and SciPy."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from pulmo_ray.evaluation.comparison import compare
from pulmo_ray.evaluation.metrics import metrics_table
from pulmo_ray.stats.predictions import Graded
from pulmo_ray.stats.resampling import Resampler
from tests.support import classified, measured, random_classified, statistic_of


@given(st.integers(0, 999), st.integers(8, 40))
def test_a_resample_scores_as_its_repeated_rows(seed, count):
    rng = np.random.default_rng(seed)
    label = rng.permutation(count) % 6 + 2000.0
    guess, weights = (label + rng.normal(0, 2, count)).round(1), rng.integers(1, 4, count)
    x, y = label.repeat(weights), guess.repeat(weights)
    lins = 2 * np.cov(x, y, bias=True)[0, 1] / (x.var() + y.var() + (x.mean() - y.mean()) ** 2)
    expected = [stats.spearmanr(x, y)[0], metrics.mean_absolute_error(x, y), metrics.r2_score(x, y), lins]
    expected.append((1 + stats.somersd(x, y).statistic) / 2)
    np.testing.assert_allclose(statistic_of(measured(label, guess))(weights[:, None] * 1.0)[:, 0], expected, atol=1e-9)

    graded = Graded(*astuple(random_classified(rng, count, 4, label=np.arange(count) % 4)))
    kappa = metrics.cohen_kappa_score(graded.label, graded.called, weights="quadratic", sample_weight=weights)
    assert statistic_of(graded)(weights[:, None] * 1.0)[0, 0] == pytest.approx(kappa, abs=1e-9)


def test_spearman_never_ranks_across_folds():
    label, fold = np.arange(20.0), np.arange(20) % 2
    table = metrics_table(measured(label, label + 100 * fold, fold=fold), Resampler(100), 2).set_index("metric")
    assert table.at["spearman", "value"] == pytest.approx(1) and table.at["spearman_pooled", "value"] < 0.6


def test_a_perfect_score_has_an_interval_and_a_constant_one_a_reason():
    label = np.arange(30) % 3
    perfect = metrics_table(Graded(*astuple(classified(label, np.eye(3)[label]))), Resampler(100), 1).iloc[0]
    assert (perfect["metric"], perfect["value"]) == ("kappa", 1) and 0.7 < perfect["low"] < 0.99
    flat = metrics_table(measured(label, np.ones(30)), Resampler(100), 1).iloc[0]
    assert np.isnan(flat["value"]) and "all the same" in flat["note"]


def test_errors_are_compared_in_their_own_unit():
    rng = np.random.default_rng(0)
    label = rng.normal(50, 20, 200)
    models = {name: measured(label, label + rng.normal(0, sd, 200)) for name, sd in [("a", 20), ("b", 5)]}
    rows = compare(models, ["c_index", "mae", "spearman"], Resampler(200, 200))
    mae = rows.set_index(["metric", "test"]).loc["mae", "bootstrap"]
    assert 8 < mae["low"] < 15 * np.sqrt(2 / np.pi) < mae["high"] and (rows["p"] < 0.01).all()
