"""A threshold means the same for the folds' mean as for each fold."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binom
from statsmodels.duration.hazard_regression import PHReg

from pulmo_ray.base.records import DecisionRule
from pulmo_ray.stats.cox import hazard_ratio
from pulmo_ray.stats.decisions import ensemble_rule, fit_triage, smoothed_youden, triage_calls
from pulmo_ray.stats.predictions import concatenate, positive_class
from pulmo_ray.tasks.registry import task_of
from tests.support import classified, survival


def fit_fold_rule(found, training_outputs=None):
    return task_of(found).fit_rule(found, training_outputs)


def decide(found, rule):
    return task_of(found).decide(found, rule)


def with_risk(risk):
    return survival(np.ones(len(risk)), np.ones(len(risk)), risk)


@given(st.integers(0, 999))
def test_half_of_new_patients_are_high_risk_though_folds_differ_by_offsets(seed):
    rng = np.random.default_rng(seed)
    offsets, known, new = rng.uniform(-2.3, -1.7, 5), rng.normal(size=80), rng.normal(size=500)

    def risks(patients):
        return offsets[:, None] + 0.02 * (patients + rng.normal(0, 0.5, (5, len(patients))))

    rule = ensemble_rule([fit_fold_rule(with_risk(own[:13]), own[13:]) for own in risks(known)])
    found = decide(with_risk(risks(new).mean(axis=0)), rule)
    assert 0.3 < found.call.mean() < 0.7 and (found.call == (found.risk > 0)).all()


def test_the_mean_of_shifted_folds_is_called_as_each_fold_is():
    rng, label = np.random.default_rng(0), np.arange(400) % 2
    folds = [classified(label, expit(offset + 0.05 * (rng.normal(size=400) + 2 * label))) for offset in (-2, -1.8, 1)]
    rule = ensemble_rule([fit_fold_rule(found.rows(np.arange(60))) for found in folds])
    found = decide(classified(label, np.mean([fold.probability for fold in folds], axis=0)), rule)
    assert (found.call == label).mean() > 0.85
    assert (found.call == (found.probability[:, 1] >= found.threshold)).all()


@pytest.mark.parametrize(("prevalence", "skill", "offset_sd"), [(0.5, 2.5, 0), (0.5, 2.5, 1.5), (0.8, 1.5, 1.5)])
def test_a_triage_rule_keeps_its_ppv_on_2000_new_patients(prevalence, skill, offset_sd):
    cleared_in_all = 0
    for seed in range(20):
        rng = np.random.default_rng([1, seed])
        offsets = rng.normal(0, offset_sd, 5)

        def patients(count, rng=rng, offsets=offsets):
            label = (rng.random(count) < prevalence).astype(int)
            own = skill * (label - 0.5) + rng.normal(0, 0.8, count)
            return label, expit(offsets[:, None] + 0.5 * (own + rng.normal(0, 0.6, (5, count))))

        label, scores = patients(500)
        rows = np.arange(500)
        validation = classified(label, scores[rows % 5, rows], fold=rows % 5)
        rule = DecisionRule(triage=fit_triage(validation, 0.9))
        label, scores = patients(2000)
        calls = triage_calls(("a", "b"), classified(label, scores.mean(axis=0)).probability, rule)
        for index, name in enumerate("ab"):
            cleared = label[calls == name]
            assert binom.cdf((cleared == index).sum(), len(cleared), 0.9) > 0.001
            cleared_in_all += len(cleared)
    assert cleared_in_all > 20 * 2000 * 0.3, "a rule that clears nobody keeps any bound"


def test_a_threshold_lies_in_the_gap_and_survives_bad_folds():
    is_class = np.arange(8) >= 4
    assert 0.3 < smoothed_youden(is_class, np.array([0.1, 0.2, 0.25, 0.3, 0.6, 0.7, 0.8, 0.99])) < 0.6
    assert smoothed_youden(is_class, np.full(8, 0.2)) == pytest.approx(0.2)
    assert smoothed_youden(is_class, is_class * 1.0) == pytest.approx(0.5, abs=0.01)
    assert smoothed_youden(is_class[:4], np.full(4, 0.2)) == 0.5


def test_calls_follow_a_rules_thresholds():
    two = classified([0, 0, 0], [0.2, 0.3, 0.95])
    rule = DecisionRule(thresholds={"a": 0.9, "b": 0.3}, triage={"b": 0.9})
    assert list(decide(two, rule).call) == [0, 1, 1]
    assert list(decide(replace(two, positive="a"), rule).call) == [1, 1, 1]
    assert list(triage_calls(two.classes, two.probability, rule)) == ["review", "review", "b"]
    three = classified([0, 0, 0], [[0.5, 0.2, 0.3], [0.55, 0.3, 0.15], [0.1, 0.6, 0.3]])
    assert list(decide(three, DecisionRule(thresholds={"a": 0.6, "b": 0.35, "c": 0.2})).call) == [2, 0, 1]
    assert list(decide(three, fit_fold_rule(three)).call) == [0, 0, 1]
    assert concatenate([decide(two, rule), two]).call is None


@pytest.mark.parametrize(
    "pair",
    [
        *("mut/WT", "Mutant/wild-type", "high/low", "yes/no", "tumour/normal", "tumor/no tumor", "1/0", "+/-"),
        *("positive/negative", "EGFR+/EGFR-", "MSI-H/MSS", "responder/non-responder", "malignant/benign", "TRUE/FALSE"),
        *("L858R/WT", "dead/alive", "present/absent", "methylated/unmethylated", "high risk/low risk", "pos/neg"),
    ],
)
def test_the_positive_class_of_a_usual_pair(pair):
    positive, negative = pair.split("/")
    assert positive_class((positive, negative), None) == positive_class((negative, positive), None) == positive


@given(st.integers(0, 999))
def test_the_hazard_ratio_is_that_of_statsmodels(seed):
    rng = np.random.default_rng(seed)
    high, event = np.arange(60) % 2 == 1, rng.random(60) < 0.7
    time = np.ceil(5 * rng.exponential(1 + high))
    fit = PHReg(time, high[:, None] * 1.0, status=event, ties="efron").fit()
    ours = hazard_ratio(pd.DataFrame({"time": time, "event": event}), high)
    np.testing.assert_allclose(ours, np.exp([fit.params[0], *fit.conf_int()[0]]), rtol=1e-5)
