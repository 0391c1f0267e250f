"""The scores of different folds' models are never ranked against each other."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from pulmo_ray.evaluation.comparison import compare
from pulmo_ray.evaluation.metrics import headline_estimate, metrics_table
from pulmo_ray.stats.curves import roc_curves
from pulmo_ray.stats.resampling import Resampler
from tests.support import auc_within_folds, classified, headline, random_classified

FOLD = np.arange(90) % 3


def model(seed):
    return random_classified(np.random.default_rng(seed), 90, 2, skill=1, label=np.arange(90) // 3 % 2, fold=FOLD)


def shifted(found, offsets):
    score = expit(logit(found.probability[:, 1]) + np.array(offsets)[found.fold])
    return replace(found, probability=np.c_[1 - score, score])


@given(st.integers(0, 999), st.integers(2, 5))
def test_the_auc_and_the_area_under_its_curve_are_the_folds_own(seed, folds):
    rng = np.random.default_rng(seed)
    found = classified(rng.integers(2, size=40), rng.integers(6, size=40) / 5, fold=rng.integers(folds, size=40))
    expected, curve = auc_within_folds(found.frame(), "b"), roc_curves(found).query("`class` == 'b'")
    assert headline(found) == pytest.approx(expected)
    assert np.trapezoid(curve["sensitivity"], 1 - curve["specificity"]) == pytest.approx(expected, abs=1e-6)


def test_a_folds_offset_changes_only_the_pooled_figure():
    plain, moved = model(0), shifted(model(0), [-3, 0, 3])
    tables = [metrics_table(found, Resampler(200), 3).set_index(["metric", "class"]) for found in (plain, moved)]
    pd.testing.assert_frame_equal(tables[0].loc["auc"], tables[1].loc["auc"])
    pooled = tables[1].at[("auc_pooled", "overall"), "value"]
    assert pooled == pytest.approx(roc_auc_score(moved.label, moved.probability[:, 1])) and pooled < headline(moved)
    pd.testing.assert_frame_equal(roc_curves(plain), roc_curves(moved))
    sites = np.arange(90) // 45
    assert headline_estimate(plain, Resampler(100), sites) == pytest.approx(
        headline_estimate(moved, Resampler(100), sites)
    )


@pytest.mark.parametrize("other_folds", [FOLD, np.arange(90) // 30, np.zeros(90, int)])
def test_a_folds_offset_changes_no_test(other_folds):
    a, b = model(0), replace(model(1), fold=other_folds)
    pairs = [{"a": a, "b": b}, {"a": shifted(a, [2, -2, 0]), "b": shifted(b, [-3, 0, 3])}]
    plain, moved = (compare(models, ["auc"], Resampler(200, 500)) for models in pairs)
    assert set(plain["test"]) == {"bootstrap", "permutation", "delong"} and plain["p"].notna().all()
    pd.testing.assert_frame_equal(plain, moved)


def test_a_model_that_is_constant_in_each_fold_scores_a_half():
    assert headline(classified(np.r_[0, 0, 0, 1, 0, 1, 1, 1], np.repeat([0.7, 0.3], 4), fold=np.arange(8) // 4)) == 0.5


def test_folds_of_one_patient_have_only_the_pooled_figure():
    found = classified(np.arange(10) % 2, np.arange(10) % 2, fold=np.arange(10))
    table = metrics_table(found, Resampler(100), 10).set_index(["metric", "class"])
    assert "in one fold" in table.at[("auc", "overall"), "note"] and np.isnan(table.at[("auc", "overall"), "value"])
    assert table.at[("auc_pooled", "overall"), "value"] == 1
