"""Average precision, calibration and survival at a horizon, against other libraries and on real tables."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit
from sklearn.metrics import average_precision_score, recall_score, roc_auc_score

import pulmo_ray
from pulmo_ray.stats.horizon import TimeAuc
from pulmo_ray.stats.metrics import point
from tests.support import classified, read_csv, reader_study, statistic_of, survival


def overall(outcome):
    return outcome.table.query("group == 'all' and `class` == 'overall'").set_index("metric")[["value", "low", "high"]]


@given(st.integers(0, 999), st.integers(1, 3))
def test_average_precision_is_scikit_learns_within_each_fold(seed, folds):
    rng = np.random.default_rng(seed)
    label, score, weights = np.arange(42) // 3 % 2, rng.integers(8, size=42) / 8, rng.integers(1, 4, 42)
    fold = np.arange(42) % folds
    own = [
        average_precision_score(label[fold == k], score[fold == k], sample_weight=weights[fold == k])
        for k in range(folds)
    ]
    found = statistic_of(classified(label, score, fold=fold), ["auprc"])(weights[:, None] * 1.0)[-1, 0]
    assert found == pytest.approx(np.average(own, weights=np.bincount(fold, weights * label)))


def test_calibration_on_a_real_table_is_that_of_statsmodels(data, tmp_path):
    rows = pd.read_csv(data / "answers/dca_predictions.csv")
    *_, column = rows.filter(like="prob_").columns
    truth = (rows["label"].astype(str) == column.removeprefix("prob_")) * 1
    risk = rows[column] ** 0.8
    classified(truth, risk).frame().to_csv(tmp_path / "p.csv", index=False)
    found = overall(pulmo_ray.evaluate(tmp_path / "p.csv", resamples=100, out=tmp_path / "out"))
    slope = sm.GLM(truth, sm.add_constant(logit(risk)), sm.families.Binomial())
    intercept = sm.GLM(truth, np.ones(len(risk)), sm.families.Binomial(), offset=logit(risk))
    for name, model in {"calibration_slope": slope, "calibration_intercept": intercept}.items():
        fit = max((model.fit(cov_type=kind) for kind in ("HC0", "nonrobust")), key=lambda fit: fit.bse.iloc[-1])
        np.testing.assert_allclose(found.loc[name], [fit.params.iloc[-1], *fit.conf_int().iloc[-1]], rtol=1e-4)
    assert found.at["observed_expected", "value"] == pytest.approx(truth.sum() / risk.sum())
    assert found.at["auprc", "value"] == pytest.approx(average_precision_score(truth, risk))
    assert "should not be taken at face value" in (tmp_path / "out/report.html").read_text()


def test_the_auc_at_a_horizon_undoes_censoring():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=40_000)
    death, last_seen = rng.exponential(np.exp(-risk)), rng.uniform(0, 2.2, 40_000)
    found = survival(np.minimum(death, last_seen), death < last_seen, risk)
    assert point(TimeAuc(found, 1.5), len(found))[0] == pytest.approx(roc_auc_score(death <= 1.5, risk), abs=0.006)


def test_hazard_ratios_on_a_real_table(data, tmp_path):
    rows = pd.read_csv(data / "tables/luad_survival.csv").drop_duplicates("case_id").dropna()
    time, event = rows["survival_months"].to_numpy(), 1 - rows["censorship"].to_numpy()
    age = np.random.default_rng(1).integers(40, 85, len(rows))  # The table has none.
    risk = np.random.default_rng(0).normal(size=len(rows)) - np.log1p(time) / 2 + age / 20
    group = np.array([*"abc"])[np.arange(len(rows)) % 3]
    survival(time, event, risk).frame().assign(age=age, group=group).to_csv(tmp_path / "p.csv", index=False)
    options = {"covariates": ["age", "group"], "horizon": 24, "resamples": 100, "out": tmp_path / "out"}
    found = overall(pulmo_ray.evaluate(tmp_path / "p.csv", **options))
    for name, term in {"hazard_ratio": risk > np.median(risk), "hazard_ratio_per_sd": risk / risk.std(ddof=1)}.items():
        for suffix, design in {
            "": np.c_[term] * 1.0,
            "_adjusted": np.c_[term, age, group == "b", group == "c"],
        }.items():
            fit = sm.PHReg(time, design, event, ties="efron").fit()
            np.testing.assert_allclose(found.loc[name + suffix], np.exp([fit.params[0], *fit.conf_int()[0]]), rtol=1e-5)
    assert read_csv(tmp_path / "out/horizon.csv")["observed"].iloc[[0, -1]].diff().iloc[-1] > 0


def test_each_readers_point_is_on_the_models_curve_page(tmp_path):
    reads = (
        reader_study(np.random.default_rng(0), readers=3, cases=60)
        .drop(columns="task")
        .replace("squamous", "tumour")
        .replace("adeno", "tumour")
    )
    reads.to_csv(tmp_path / "reads.csv", index=False)
    pulmo_ray.readers_analyse(tmp_path / "reads.csv", resamples=100, permutations=100, out=tmp_path / "out")
    points = read_csv(tmp_path / "out/reader_points.csv").set_index(["reader", "condition"])
    for key, own in reads.groupby(["reader", "condition"]):
        expected = recall_score(own["truth"], own["diagnosis"], labels=["tumour", "benign"], average=None)
        np.testing.assert_allclose(points.loc[key, ["sensitivity", "specificity"]].to_numpy(float).ravel(), expected)
    assert "model's curve" in (tmp_path / "out/figures/readers_1.svg").read_text()
