from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm, rankdata
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests

from pulmo_ray.evaluation.comparison import compare
from pulmo_ray.stats.resampling import Resampler
from tests.support import classified, random_classified, survival


def overall(models, metrics=("auc",), **options):
    table = compare(dict(zip("abcdef", models, strict=False)), metrics, Resampler(), **options)
    return table[table["class"] == "overall"].set_index("test")


def test_delong_as_in_proc(data):
    rows = pd.read_csv(data / "answers/aSAH.csv")
    row = overall([classified(rows["outcome"] == "Poor", rows[name] / 10) for name in ("wfns", "s100b")]).loc["delong"]
    assert (round(row["value_a"], 4), round(row["value_b"], 4), round(row["p"], 6)) == (0.8237, 0.7314, 0.027176)
    assert norm.isf(row["p"] / 2) == pytest.approx(2.208984, abs=1e-6)


@pytest.mark.parametrize("metric", ["auc", "accuracy"])
def test_permutation_p_is_that_of_all_swaps_of_patients(metric):
    rng, patient = np.random.default_rng(3), np.repeat(np.arange(9), 2)
    label = patient % 2
    a, b = (np.clip(rng.normal(0.5 + skill * (label - 0.5), 0.2), 0, 1).round(1) for skill in (0.5, 0.15))
    score = partial(roc_auc_score, label) if metric == "auc" else lambda p: np.mean((p > 0.5) == label)
    x, y = (rankdata(a), rankdata(b)) if metric == "auc" else (a, b)
    swaps = [np.array(swap, bool)[patient] for swap in product([0, 1], repeat=9)]
    null = np.abs([score(np.where(swap, y, x)) - score(np.where(swap, x, y)) for swap in swaps])
    table = overall([classified(label, p, patient=patient) for p in (a, b)], [metric])
    assert table.loc["permutation", "p"] == pytest.approx(np.mean(null >= null[0] - 1e-12), abs=0.012)
    assert "delong" not in table.index


def test_the_tests_agree_and_holm_runs_over_pairs():
    rng = np.random.default_rng(0)
    label = rng.integers(3, size=500)
    table = overall([random_classified(rng, 500, skill=skill, label=label) for skill in (1.3, 1.2, 1.1)], wilcoxon=True)
    for test in ("bootstrap", "permutation"):
        np.testing.assert_allclose(table.loc[test, "p"], table.loc["delong", "p"], atol=0.03)
    np.testing.assert_allclose(
        table.loc["delong", "p_adjusted"], multipletests(table.loc["delong", "p"], method="holm")[1]
    )
    assert table.loc["wilcoxon-replicates", "note"].str.contains("Not a test on patients").all()


def test_a_clear_difference_survives_27_comparisons_and_none_has_p_1():
    rng = np.random.default_rng(0)
    label = rng.integers(2, size=300)
    good, poor = (random_classified(rng, 300, 2, skill, label) for skill in (2.5, 0.3))
    assert (27 * overall([good, poor])["p"]).between(1e-310, 0.01).all()
    same = overall([good, good])
    assert (same["p"] == 1).all() and same.loc["bootstrap", "low"] < 0 < same.loc["bootstrap", "high"]


def test_cohorts_are_resampled_apart_and_survival_is_compared():
    rng = np.random.default_rng(0)
    found = random_classified(rng, 300)
    apart = overall([found, found], paired=False)
    assert list(apart.index) == ["bootstrap"] and 0.02 < apart["high"].item() < 0.06
    risk = rng.normal(size=200)
    time, event = rng.exponential(np.exp(-risk)), rng.random(200) < 0.7
    table = overall([survival(time, event, r) for r in (1000 * risk, rng.normal(size=200))], ["c_index"])
    assert (table["difference"] > 0.15).all() and (table["p"] < 0.001).all()


@pytest.mark.parametrize("positives", [1, 2, 3])
def test_a_rare_class_gives_no_false_differences(positives):
    rng, label, rejected = np.random.default_rng(positives), np.arange(60) < positives, []
    for _ in range(100):
        models = {name: classified(label, rng.random(60)) for name in "ab"}
        rejected += list(compare(models, ["auc"], Resampler(100, 100))["p"] < 0.05)
    assert np.mean(rejected) <= 0.08


def test_four_disagreements_prove_nothing():
    label = np.arange(100) % 2
    table = overall([classified(label, label), classified(label, label ^ (np.arange(100) < 4))], ["accuracy"])
    assert (table["p"] > 0.05).all()


def test_means_over_different_classes_are_not_subtracted():
    rng = np.random.default_rng(0)
    table = overall(
        [random_classified(rng, 90, label=np.arange(90) % kinds) for kinds in (3, 2)], ["sensitivity"], paired=False
    )
    assert table[["difference", "p"]].isna().all(axis=None) and "different classes" in table["note"].item()
