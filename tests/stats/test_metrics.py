from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from statsmodels.stats.proportion import proportion_confint

from pulmo_ray.stats import operating
from pulmo_ray.stats.metrics import RATES, ClassMetrics, Concordance, calls_of
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import score_table
from pulmo_ray.stats.survival import follow_up, kaplan_meier, risk_groups
from tests.support import classified, random_classified, statistic_of, survival

SEEDS = st.integers(0, 10**6)


def tied(seed, count, classes):
    """Few distinct probabilities, and often a class that is absent."""
    rng = np.random.default_rng(seed)
    votes = rng.integers(0, 3, (count, classes)) + 0.5
    return classified(
        rng.integers(rng.integers(1, classes + 1), size=count), votes / votes.sum(axis=1, keepdims=True)
    ), rng


def by_sklearn(label, probability):
    classes, call = range(probability.shape[1]), probability.argmax(axis=1)
    rows = []
    for c in classes:
        truth, called = label == c, call == c
        ppv, recall, f1, _ = sk.precision_recall_fscore_support(
            truth, called, labels=[True, False], zero_division=np.nan
        )
        auc = sk.roc_auc_score(truth, probability[:, c]) if 0 < truth.mean() < 1 else np.nan
        brier = sk.mean_squared_error(truth, probability[:, c])
        auprc = sk.average_precision_score(truth, probability[:, c]) if truth.any() else np.nan
        rows.append([auc, sk.accuracy_score(truth, called), recall[0], recall[1], ppv[0], ppv[1], f1[0], brier, auprc])
    table = pd.DataFrame(rows)
    overall = table.mean()
    overall[1] = sk.accuracy_score(label, call)
    return np.vstack([table, table.iloc[1] if len(table) == 2 else overall]).T.ravel()


@given(SEEDS, st.integers(1, 30), st.integers(2, 4))
def test_weighted_metrics_equal_scikit_learn_on_repeated_rows(seed, count, classes):
    found, rng = tied(seed, count, classes)
    weights = rng.integers(1, 4, count)
    rows = np.repeat(np.arange(count), weights)
    expected = by_sklearn(found.label[rows], found.probability[rows])
    np.testing.assert_allclose(statistic_of(found)(weights[:, None].astype(float))[:, 0], expected, atol=1e-12)


@given(SEEDS, st.integers(4, 30))
def test_youden_in_a_replicate_is_youden_on_its_rows(seed, count):
    rng = np.random.default_rng(seed)
    label, weights = np.arange(count) % 2, np.r_[1, 1, rng.integers(0, 3, count - 2)]
    score = (rng.integers(0, 6, count) + 2 * label) / 8
    false, true, _ = sk.roc_curve(label, score, sample_weight=weights)
    statistic = ClassMetrics(classified(label, score), None, RATES)
    values = dict(zip(statistic.keys, statistic(weights[:, None].astype(float))[:, 0], strict=True))
    assert values["sensitivity", "b"] + values["specificity", "b"] - 1 == pytest.approx((true - false).max())


@given(SEEDS, st.integers(1, 40), st.integers(1, 3))
def test_c_index_equals_a_count_of_pairs(seed, count, folds):
    rng = np.random.default_rng(seed)
    time, event, risk, fold, weights = (rng.integers(top, size=count) for top in (6, 2, 4, folds, 3))
    right = pairs = 0
    for i in np.flatnonzero(event):
        for j in np.flatnonzero(fold == fold[i]):
            if time[i] < time[j] or (time[i] == time[j] and not event[j]):
                pairs += weights[i] * weights[j]
                right += weights[i] * weights[j] * (1 + np.sign(risk[i] - risk[j])) / 2
    value = Concordance(survival(time, event, risk, fold=fold))(weights[:, None].astype(float))[0, 0]
    np.testing.assert_allclose(value, right / pairs if pairs else np.nan)


@given(SEEDS, st.integers(1, 25), st.integers(2, 4))
def test_intervals_hold_the_estimate_and_have_width_or_there_is_a_reason(seed, count, classes):
    table = score_table(tied(seed, count, classes)[0], Resampler(100), 1, statistic_of)
    known = table[table["value"].notna()]
    assert ((known["low"] >= 0) & (known["low"] <= known["value"]) & (known["value"] <= known["high"])).all()
    assert (known["high"] <= 1).all() and (known["high"] - known["low"] > 1e-9).all()
    undefined = table[table["value"].isna()]
    assert undefined["note"].str.startswith("Undefined").all() and undefined[["low", "high"]].isna().all(axis=None)


def interval(found, metric="auc", name="overall", **options):
    table = score_table(found, Resampler(**options), found.folds, statistic_of).set_index(["metric", "class"])
    return table.loc[(metric, name), ["low", "high"]].to_numpy(float)


def test_intervals_are_wilsons_for_independent_rows():
    found = classified(np.arange(100) % 2, np.where((np.arange(100) % 2 == 1) ^ (np.arange(100) < 12), 0.9, 0.1))
    np.testing.assert_allclose(interval(found, "accuracy"), proportion_confint(88, 100, method="wilson"), atol=0.004)
    perfect = classified(np.arange(40) % 2, np.arange(40) % 2)
    np.testing.assert_allclose(interval(perfect, "sensitivity", "b"), proportion_confint(20, 20, method="wilson"))


def test_copies_of_a_patient_add_nothing_and_folds_widen():
    found = random_classified(np.random.default_rng(0), 300, skill=0.8)
    rows = np.repeat(np.arange(300), 4)
    plain, copied = interval(found), interval(classified(found.label[rows], found.probability[rows], patient=rows))
    folded = interval(classified(found.label, found.probability, fold=np.arange(300) % 5))
    np.testing.assert_allclose(copied, plain, atol=0.003)
    assert np.diff(folded) / np.diff(plain) == pytest.approx(1.5, abs=0.08)


def test_triage_takes_the_most_cases_whose_lower_bound_meets_the_bar():
    found = random_classified(np.random.default_rng(1), 600, classes=2, skill=2)
    table = operating.triage(found, {"ppv": 0.9, "npv": 0.999}).set_index(["metric", "class"])
    score, sick = found.probability[:, 1], found.label == 1
    meeting = [
        t for t in score if proportion_confint(sick[score >= t].sum(), (score >= t).sum(), method="wilson")[0] >= 0.9
    ]
    assert tuple(table.loc[("ppv", "b"), ["threshold", "share_cleared"]]) == (
        min(meeting),
        (score >= min(meeting)).mean(),
    )
    assert tuple(table.loc[("npv", "b"), ["status", "cleared"]]) == ("not attainable", 0)


def test_kaplan_meier_and_log_rank_equal_statsmodels():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=200)
    time, event, high = (
        np.ceil(rng.exponential(20 * np.exp(-0.3 * risk))),
        rng.random(200) < 0.6,
        risk > np.median(risk),
    )
    found = risk_groups(survival(time, event, risk))
    curve, expected = (
        kaplan_meier(found).query("risk_group == 'high risk' and events > 0"),
        SurvfuncRight(time[high], event[high]),
    )
    np.testing.assert_allclose(
        curve[["time", "survival", "at_risk"]].T, [expected.surv_times, expected.surv_prob, expected.n_risk]
    )
    row = follow_up(found).iloc[0]
    np.testing.assert_allclose([row["logrank_chi2"], row["logrank_p"]], survdiff(time, event, high))
    assert (row["events"], row["median_follow_up"]) == (event.sum(), SurvfuncRight(time, ~event).quantile(0.5))


def test_a_risk_of_two_values_still_gives_two_groups():
    assert risk_groups(survival(np.arange(10), np.ones(10), np.arange(10) < 7))["high"].sum() == 7


def test_a_tie_is_called_alike_in_any_order_of_columns():
    found = classified([0, 1], [0.5, 0.5])
    assert calls_of(found)[:, 0].all() and calls_of(replace(found, classes=("b", "a")))[:, 1].all()
