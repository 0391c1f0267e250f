import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.inter_rater import aggregate_raters, fleiss_kappa

import pulmo_ray
from pulmo_ray.stats.metrics import point
from pulmo_ray.stats.readers.agreement import Kappa
from pulmo_ray.stats.readers.models import gee, two_way
from tests.support import classified, headline, read_csv, reader_study


def analysed(reads, folder):
    reads.to_csv(folder / "reads.csv", index=False)
    outcome = pulmo_ray.readers_analyse(folder / "reads.csv", out=folder, permutations=500)
    return outcome.table.set_index(["analysis", "group"]).sort_index(), outcome.summary


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    reads = reader_study(np.random.default_rng(0), reader_spread=0.8)
    results, _ = analysed(reads, tmp_path_factory.mktemp("study"))
    correct, assisted = reads["diagnosis"] == reads["truth"], reads["condition"] == "assisted"
    return reads.assign(correct=correct * 1, ai=assisted * 1, pair=reads["reader"] + reads["case"].astype(str)), results


def test_fleiss_1971(data):
    counts, _ = aggregate_raters(pd.read_csv(data / "answers/fleiss1971_diagnoses.csv").to_numpy(str))
    assert round(2 * point(Kappa(counts), len(counts))[0] - 1, 3) == 0.430


def test_gee_on_ohio(data):
    rows = pd.read_csv(data / "answers/gee_ohio.csv")
    design = sm.add_constant(rows[["age", "smoke"]]).to_numpy()
    estimates, errors = gee(rows["resp"].to_numpy(), design, rows["id"].to_numpy(), sm.families.Binomial())
    assert (round(estimates[2], 4), round(errors[2], 4)) == (0.2651, 0.1777)


def test_van_dyke_by_obuchowski_rockette_and_hillis(data):
    """MRMCaov gives p = 0.0517 on 15.26 degrees of freedom, with jackknife covariances."""
    rows = pd.read_csv(data / "answers/VanDyke.csv")
    aucs = {key: headline(classified(g["truth"], g["rating"] / 5)) for key, g in rows.groupby(["treatment", "reader"])}
    means = pd.Series(aucs).groupby(level=0).mean()
    assert list(means.round(4)) == [0.8970, 0.9408]
    for key, group in rows.groupby(["treatment", "reader"]):
        without = np.array([roc_auc_score(*group.drop(row)[["truth", "rating"]].to_numpy().T) for row in group.index])
        pseudo = aucs[key] + 113 * (without.mean() - without)
        rows.loc[group.index, "influence"] = (pseudo - means[key[0]]) * (2 * key[0] - 3) / (5 * 114)
    spread, freedom = two_way(rows["influence"].to_numpy(), rows["reader"], rows["case"])
    assert freedom == pytest.approx(15.26, abs=0.01)
    assert 2 * stats.t.sf((means[2] - means[1]) / spread**0.5, freedom) == pytest.approx(0.0517, abs=1e-4)


@pytest.mark.parametrize(
    ("key", "formula", "where", "cluster", "term"),
    [
        (("odds_ratio", "all"), "correct ~ ai + task + experience", "ai >= 0", "pair", "ai"),
        (("odds_ratio", "task=frozen"), "correct ~ ai + experience", "task == 'frozen'", "reader", "ai"),
        (("period_interaction", "all"), "correct ~ ai * period + experience", "ai >= 0", "reader", "ai:period"),
        (("first_period_odds_ratio", "all"), "correct ~ ai + experience", "period == 1", "reader", "ai"),
        (("time_ratio", "all"), "np.log(seconds) ~ ai + task + experience", "ai >= 0", "reader", "ai"),
    ],
)
def test_models_equal_statsmodels_formulas(study, key, formula, where, cluster, term):
    reads, results = study
    family = sm.families.Binomial() if formula.startswith("correct") else sm.families.Gaussian()
    fit = smf.gee(formula, cluster, reads.query(where), family=family, cov_struct=sm.cov_struct.Exchangeable()).fit()
    expected = [*np.exp([fit.params[term], *fit.conf_int().loc[term]]), fit.pvalues[term]]
    np.testing.assert_allclose(results.loc[key, ["estimate", "low", "high", "p"]].to_numpy(float), expected, rtol=1e-4)


def test_readers_who_differ_widen_the_two_way_interval(study):
    row = study[1].loc["odds_ratio", "all"]
    assert np.log(row["two_way_high"] / row["two_way_low"]) > 1.5 * np.log(row["high"] / row["low"])


def test_kappa_cohens_d_and_outcome_classes(study):
    reads, results = study
    value = results["estimate"]
    before, after = (reads[reads["ai"] == ai].set_index(["case", "reader"]) for ai in (0, 1))
    assert value["fleiss_kappa", "assisted"] == pytest.approx(
        fleiss_kappa(aggregate_raters(after["diagnosis"].unstack().to_numpy(str))[0])
    )
    pooled = np.sqrt((before["confidence"].var() + after["confidence"].var()) / 2)
    assert value["cohens_d", "all"] == pytest.approx(
        (after["confidence"].mean() - before["confidence"].mean()) / pooled
    )
    wrong, followed = after["ai_prediction"] != after["truth"], after["ai_prediction"] == after["diagnosis"]
    assert value["improved", "all"] == pytest.approx((after["correct"] > before["correct"]).mean())
    assert value["strict_harm", "all"] == pytest.approx((wrong & followed & (before["correct"] == 1)).mean())
    assert value["adoption_when_wrong", "all"] == pytest.approx(followed[wrong].mean())
    shares = value.xs("all", level="group")
    assert shares[["improved", "confirmed", "resilient", "failed"]].sum() == pytest.approx(1)
    assert shares[["missed_opportunity", "accuracy_loss", "both_failed"]].sum() == pytest.approx(shares["failed"])


def test_hard_cases_show_no_effect_where_there_is_none_and_skips_are_named(tmp_path):
    reads = reader_study(np.random.default_rng(1), cases=600, effect=0)[
        ["reader", "case", "condition", "diagnosis", "truth"]
    ]
    results, summary = analysed(reads, tmp_path)
    assert 0.85 < results.at[("odds_ratio", "difficulty=high"), "estimate"] < 1.18
    assert "no seconds column" in summary and "time_ratio" not in results.index


def test_perfect_assisted_reads_have_no_odds_ratio(tmp_path):
    reads = reader_study(np.random.default_rng(2), readers=2, cases=12)
    reads["diagnosis"] = reads["diagnosis"].where(reads["condition"] == "unassisted", reads["truth"])
    results, _ = analysed(reads, tmp_path)
    assert (
        np.isnan(results.at[("odds_ratio", "all"), "estimate"])
        and "all right" in results.at[("odds_ratio", "all"), "note"]
    )
    assert results.at[("accuracy", "assisted"), "low"] < 0.8


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("condition", "maybe", "assisted or unassisted"),
        ("case", 4, "read it already"),
        ("truth", "other", "differs within one case"),
        ("seconds", 0, "above 0"),
    ],
)
def test_bad_reads_are_refused_by_row(tmp_path, column, value, cause):
    reads = reader_study(np.random.default_rng(0), readers=2, cases=8)
    reads.loc[8, column] = value
    with pytest.raises(pulmo_ray.InputError, match=rf"row \d+.*{cause}"):
        analysed(reads, tmp_path)


def test_schedules_are_balanced_blind_and_never_replaced(pulmo, tmp_path):
    pd.DataFrame({"reader": list("abcdefgh"), "experience": ["junior", "senior"] * 4}).to_csv(
        tmp_path / "r.csv", index=False
    )
    pd.DataFrame({"case": range(30), "truth": "secret"}).to_csv(tmp_path / "c.csv", index=False)
    command = ["readers", "assign", tmp_path / "r.csv", "--cases", tmp_path / "c.csv", "--out", tmp_path / "out"]
    pulmo(*command)
    plan = read_csv(tmp_path / "out/schedule.csv")
    assert list(plan.groupby(["experience", "period", "condition"])["reader"].nunique()) == [2] * 8
    orders = plan.groupby(["reader", "condition"])["case"].agg(tuple)
    assert orders.nunique() == 16 and all(sorted(order) == list(range(30)) for order in orders) and "truth" not in plan
    pulmo(*command)
    assert "another schedule" in pulmo(*command, "--seed", 1, status=2).err


def test_kappas_interval_is_that_of_resampled_cases(study):
    reads, results = study
    counts, rng = (
        aggregate_raters(
            reads[reads["ai"] == 1].pivot(index="case", columns="reader", values="diagnosis").to_numpy(str)
        )[0],
        np.random.default_rng(0),
    )
    expected = np.percentile([fleiss_kappa(rng.choice(counts, len(counts))) for _ in range(2000)], [2.5, 97.5])
    np.testing.assert_allclose(
        results.loc[("fleiss_kappa", "assisted"), ["low", "high"]].to_numpy(float), expected, atol=0.01
    )


def test_readers_who_agree_by_chance_are_no_surer_than_independent_reads():
    influence = np.concatenate([np.roll([1.0, -1, 0, 0, 0, 0], 2 * reader) for reader in range(3)])
    assert two_way(influence, pd.Series(np.arange(18) // 6), pd.Series(np.arange(18) % 6))[0] == pytest.approx(6)


def test_names_that_cannot_be_matched_or_ordered_are_refused(tmp_path):
    reads = reader_study(np.random.default_rng(0), readers=2, cases=30)
    for column, names, cause in [
        ("ai_prediction", {"adeno": "LUAD"}, "never adeno"),
        ("period", {1: "pre", 2: "post"}, "1 or 2"),
    ]:
        with pytest.raises(pulmo_ray.InputError, match=cause):
            analysed(reads.assign(**{column: reads[column].replace(names)}), tmp_path)
