"""Do intervals cover, and tests hold their level? 2,000 seeded simulations each."""

from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from pulmo_ray.evaluation.comparison import compare
from pulmo_ray.stats.metrics import point
from pulmo_ray.stats.predictions import Graded
from pulmo_ray.stats.readers.models import effect
from pulmo_ray.stats.resampling import Resampler, estimate, fold_allowance
from tests.support import classified, headline, measured, reader_study, statistic_of, survival

pytestmark = pytest.mark.accept
RUNS = 2000


def rate(name, trial):
    shares = np.mean([trial(np.random.default_rng([7, run]), run) for run in range(RUNS)], axis=0)
    print(f"\n{name}: {np.round(100 * shares, 1)}%")
    return shares


def covers(found, truth, run):
    ends = estimate(statistic_of(found, ["auc"]), found.cluster, Resampler(seed=run), fold_allowance(found.folds))
    return ends.low[-1] <= truth <= ends.high[-1]


def test_auc_of_08_with_200_patients_of_several_slides():
    def trial(rng, run):
        patient = np.repeat(np.arange(200), rng.integers(1, 5, 200))
        label = rng.integers(2, size=200)[patient]
        noise = np.sqrt(0.6) * rng.normal(size=200)[patient] + np.sqrt(0.4) * rng.normal(size=len(patient))
        return covers(classified(label, norm.cdf(noise + np.sqrt(2) * norm.ppf(0.8) * label), patient), 0.8, run)

    assert 0.92 <= rate("AUC 0.8, clustered", trial) <= 0.97


def test_auc_of_097_with_20_positives():
    def trial(rng, run):
        label = np.arange(200) < 20
        return covers(
            classified(label, norm.cdf(rng.normal(size=200) + np.sqrt(2) * norm.ppf(0.97) * label - 1)), 0.97, run
        )

    assert rate("AUC 0.97, rare class", trial) >= 0.88


def test_c_index_with_100_patients():
    def cohort(rng, count):
        risk = rng.normal(size=count)
        death, last_seen = rng.exponential(np.exp(-risk)), rng.uniform(0, 2, count)
        return survival(np.minimum(death, last_seen), death < last_seen, risk)

    truth = headline(cohort(np.random.default_rng(0), 300_000))
    assert 0.92 <= rate("C-index", lambda rng, run: covers(cohort(rng, 100), truth, run)) <= 0.98


def cross_validated(rng, label, fold):
    """A nearest-centroid classifier on features that are pure noise."""
    features, scores = rng.normal(size=(len(label), 10)), np.empty(len(label))
    for test in (fold == k for k in range(5)):
        sick, well = (features[~test & (label == kind)].mean(axis=0) for kind in (1, 0))
        scores[test] = (features[test] - (sick + well) / 2) @ (sick - well)
    return classified(label, 1 / (1 + np.exp(-scores)), fold=fold)


def test_cross_validation_on_noise():
    label, fold = np.arange(100) % 2, np.arange(100) // 2 % 5

    def rejects(rng, run):
        table = compare(
            {name: cross_validated(rng, label, fold) for name in "ab"}, ["auc"], Resampler(permutations=1000, seed=run)
        )
        return table.loc[table["class"] == "overall", "p"].to_numpy() < 0.05

    assert rate("Cross-validated", lambda rng, run: covers(cross_validated(rng, label, fold), 0.5, run)) >= 0.93
    assert (rate("False rejections by bootstrap, permutation, DeLong", rejects) <= 0.07).all()


@pytest.mark.parametrize("by_site", [False, True])
def test_cross_validation_of_a_real_signal(by_site):
    """Sites differ in prevalence and shift the features. The truth is the folds' models' AUC on new patients."""
    direction = np.r_[np.full(4, 0.5), np.zeros(6)]

    def cohort(rng):
        site = np.arange(90) % 3
        label = (rng.random(90) < np.array([0.3, 0.5, 0.7])[site]).astype(int)
        fold = site if by_site else np.argsort(np.argsort(label + rng.random(90))) % 5
        return label, site, fold

    def fitted(rng, label, site, fold):
        shifts = rng.normal(0, 0.7 if by_site else 0, (3, 10))
        features, scores = rng.normal(size=(90, 10)) + np.outer(label, direction) + shifts[site], np.empty(90)
        aucs, pairs = [], []
        for test in (fold == k for k in np.unique(fold)):
            sick, well = (features[~test & (label == kind)].mean(axis=0) for kind in (1, 0))
            scores[test] = (features[test] - (sick + well) / 2) @ (sick - well)
            aucs.append(norm.cdf(direction @ (sick - well) / np.linalg.norm(sick - well) / np.sqrt(2)))
            pairs.append(label[test].sum() * (1 - label[test]).sum())
        return classified(label, 1 / (1 + np.exp(-scores)), fold=fold), np.average(aucs, weights=pairs)

    def rejects(rng, run):
        patients = cohort(rng)
        models = {name: fitted(rng, *patients)[0] for name in "ab"}
        table = compare(models, ["auc"], Resampler(permutations=1000, seed=run))
        return table.loc[table["class"] == "overall", "p"].to_numpy() < 0.05

    name = "One site to a fold" if by_site else "Five folds"
    assert rate(name, lambda rng, run: covers(*fitted(rng, *cohort(rng)), run)) >= 0.93
    assert (rate("False rejections by bootstrap, permutation, DeLong", rejects) <= 0.07).all()


def test_readers_whose_own_effects_differ_but_average_none(monkeypatch):
    monkeypatch.setitem(globals(), "RUNS", 400)

    def rejects(rng, run):
        reads = reader_study(rng, cases=80, effect=0, reader_spread=0.6)
        reads = reads.assign(
            assisted=reads["condition"] == "assisted", correct=(reads["diagnosis"] == reads["truth"]) * 1.0
        )
        return pd.Series(effect(reads, "correct", by_pair=True))[["p", "two_way_p"]].to_numpy(float) < 0.05

    by_gee, two_way = rate("False rejections by the paper's GEE, and two-way", rejects)
    assert two_way <= 0.08 < by_gee


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("count", [40, 150])
def test_metrics_of_numbers_and_kappa(count, skewed, monkeypatch):
    """Skewed labels are mostly near 0, as PD-L1's are, and their errors grow with them."""
    monkeypatch.setitem(globals(), "RUNS", 1000)

    def cohorts(rng, count):
        label = 100 * rng.beta(0.5, 1.2, count) if skewed else rng.normal(30, 25, count)
        guess = 6 + 0.8 * label + rng.normal(0, 1, count) * (6 + label / 6 if skewed else 18)
        grade, call = np.digitize([label, guess], [10, 30, 50])
        return measured(label, guess), Graded(*astuple(classified(grade, np.eye(4)[call])))

    def statistics(found):
        return [statistic_of(found[0]), statistic_of(found[1], ["kappa"])]

    truth = np.concatenate([point(own, 300_000) for own in statistics(cohorts(np.random.default_rng(0), 300_000))])

    def trial(rng, run):
        ends = [estimate(own, np.arange(count), Resampler(400, seed=run)) for own in statistics(cohorts(rng, count))]
        return (np.r_[ends[0].low, ends[1].low] <= truth) & (truth <= np.r_[ends[0].high, ends[1].high])

    assert (rate("Spearman, MAE, R², concordance, C-index, kappa", trial) >= 0.93).all()
