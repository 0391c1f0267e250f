import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_curve

from pulmo_ray.base.names import short_names
from pulmo_ray.pipelines.runtime import tasks
from tests.support import auc_within_folds, random_classified, read_csv, survival

FRAME = random_classified(
    np.random.default_rng(0), 120, 2, patient=np.arange(120) // 2, fold=np.arange(120) // 2 % 3
).frame()


@pytest.fixture
def evaluate(pulmo, tmp_path):
    def run(table, *flags, status=0):
        (tmp_path / "p.csv").write_text(table if isinstance(table, str) else table.to_csv(index=False))
        printed = pulmo("evaluate", tmp_path / "p.csv", "--out", tmp_path, *flags, status=status)
        return printed.err if status else read_csv(tmp_path / "metrics.csv").set_index(["group", "metric", "class"])

    return run


def test_table_1_of_the_hila_paper(evaluate, data):
    metrics = (
        evaluate((data / "answers/hila_virchow_predictions.csv").read_text()).xs("overall", level="class").loc["all"]
    )
    published = {"auc": (0.9695, 0.0131), "accuracy": (0.9125, 0.0337), "ppv": (0.8149, 0.0763)}
    published |= {"sensitivity": (0.8076, 0.0792), "specificity": (0.9714, 0.0122), "f1": (0.7995, 0.0704)}
    assert {
        name: tuple(metrics.loc[name, ["fold_mean", "fold_sd"]].astype(float).round(4)) for name in published
    } == published


def test_decision_curve_as_in_r(evaluate, data, tmp_path):
    evaluate((data / "answers/dca_predictions.csv").read_text())
    ours = read_csv(tmp_path / "decision_curve.csv").query("`class` == 'cancer'")
    np.testing.assert_allclose(
        ours[["threshold", "net_benefit"]], pd.read_csv(data / "answers/dca_from_r.csv"), atol=1e-9
    )


def test_a_table_as_people_save_it_gives_the_same_numbers(evaluate):
    messy = FRAME.sample(frac=1, random_state=0).assign(
        label=lambda t: " " + t["label"].where(t.index % 5 > 0, t["label"].str.upper())
    )
    text = messy.rename(columns={"sample_id": "Sample ID", "label": " LABEL", "prob_a": "Prob_a"}).to_csv(
        index=False, sep=";", decimal=","
    )
    pd.testing.assert_frame_equal(
        evaluate("\ufeffResults, May;;\n\n" + text.replace("\n", "\r\n;;\r\n", 4)), evaluate(FRAME)
    )


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("prob_a", "", "a number is needed"),
        ("prob_a", "0.999", "not to 1"),
        ("prob_a", "-3", "between 0 and 1"),
        ("label", "c", "unknown label"),
        ("sample_id", "s000000", "once"),
    ],
)
def test_bad_rows_are_refused_by_number(evaluate, column, value, cause):
    table = FRAME.astype(str)
    table.loc[5, column] = value
    assert re.search(f"row 7.*{cause}", evaluate(table, status=2))


def test_class_names_stay_text(evaluate, tmp_path):
    names = {"a": "<script>$x^$", "b": "=1+1"}
    table = FRAME.assign(label=FRAME["label"].map(names)).rename(
        columns={f"prob_{k}": f"prob_{v}" for k, v in names.items()}
    )
    metrics = evaluate(table, "--by", "label", "--refit-youden", "--ppv", 0.6)
    assert "'=1+1" in metrics.index.get_level_values("class")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and not re.search(r'(src|href)="(?!data:|#part-)', page)
    assert not any(
        re.search(r"(^|,)=", path.read_text(), re.M) for path in tmp_path.glob("*.csv") if path.name != "p.csv"
    )
    drawn = ElementTree.parse(tmp_path / "figures/confusion.svg").getroot()
    assert set(names.values()) <= set(drawn.itertext())
    assert base64.b64encode((tmp_path / "figures/roc.svg").read_bytes()).decode() in page


def test_subgroups_join_by_slide_or_by_patient(evaluate, tmp_path):
    sites = FRAME.assign(Site=np.where(FRAME.index < 50, "north", "south"))
    north = sites[sites["Site"] == "north"]
    for labels in (
        sites[["sample_id", "Site"]].assign(sample_id=sites["sample_id"] + ".svs"),
        sites[["patient_id", "Site"]],
    ):
        labels[::-1].to_csv(tmp_path / "labels.csv", index=False)
        metrics = evaluate(FRAME, "--labels", tmp_path / "labels.csv", "--by", "site")
        assert metrics.at[("north", "auc", "b"), "value"] == pytest.approx(auc_within_folds(north, "b"))
    errors = read_csv(tmp_path / "errors.csv").set_index(["group", "class"])
    assert errors.at[("north", "b"), "false_positives"] == ((north["label"] == "a") & (north["prob_b"] > 0.5)).sum()


def test_thresholds_are_fixed_beforehand_or_labelled(evaluate, tmp_path):
    sick = FRAME["label"] == "b"
    assert (
        evaluate(FRAME, "--threshold", 0.2).at[("all", "sensitivity", "b"), "value"]
        == (FRAME["prob_b"][sick] >= 0.2).mean()
    )
    other = random_classified(np.random.default_rng(5), 99, 2).frame()
    other.to_csv(tmp_path / "val.csv", index=False)
    evaluate(FRAME, "--thresholds-from", tmp_path / "val.csv", "--refit-youden")
    points = read_csv(tmp_path / "operating_points.csv").query("`class` == 'b' and metric == 'sensitivity'")
    for table, word, (_, row) in zip([other, FRAME], ["beforehand", "refitted"], points.iterrows(), strict=True):
        false, true, cuts = roc_curve(table["label"] == "b", table["prob_b"])
        cut = cuts[np.argmax(true - false)]
        assert word in row["rule"] and (row["threshold"], row["value"]) == pytest.approx(
            (cut, (FRAME["prob_b"][sick] >= cut).mean())
        )
    assert "not fixed beforehand" in evaluate(FRAME, "--thresholds-from", tmp_path / "p.csv", status=2)


def test_survival_pairs_stay_within_folds(evaluate, tmp_path):
    time, fold = np.arange(1, 41), np.arange(40) % 2
    metrics = evaluate(survival(time, time % 5 > 0, 100 * fold - time, fold=fold).frame())
    assert metrics.at[("all", "c_index", "overall"), "value"] == 1 > metrics.at[("all", "c_index", "overall"), "low"]
    assert read_csv(tmp_path / "survival.csv")["logrank_p"].item() < 1e-3
    assert np.isnan(evaluate(survival(time, time < 0, time).frame()).at[("all", "c_index", "overall"), "value"])


def test_ray_tasks_give_the_same_numbers(evaluate, cluster, monkeypatch):
    alone, calls, ray_map = evaluate(FRAME), [], tasks.ray_map
    monkeypatch.setattr(tasks, "FAN_OUT_FROM", 0)
    monkeypatch.setattr(tasks, "ray_map", lambda *arguments: calls.append(1) or ray_map(*arguments))
    pd.testing.assert_frame_equal(evaluate(FRAME), alone, rtol=1e-12)
    assert calls


def test_compare_pairs_rows_by_id_and_refuses_other_sets(pulmo, tmp_path):
    other = FRAME.assign(prob_a=FRAME["prob_a"] / 2 + np.linspace(0, 0.5, 120), prob_b=lambda t: 1 - t["prob_a"])
    FRAME.to_csv(tmp_path / "a.csv", index=False)

    def compare(table, *flags, status=0):
        table.to_csv(tmp_path / "b.csv", index=False)
        return pulmo("compare", tmp_path / "a.csv", tmp_path / "b.csv", "--out", tmp_path, *flags, status=status).err

    compare(other.iloc[::-1, ::-1])
    row = read_csv(tmp_path / "comparisons.csv").query("`class` == 'b' and test == 'bootstrap'").iloc[0]
    expected = np.subtract(*(auc_within_folds(t, "b") for t in (FRAME, other)))
    assert (row["a"], row["b"], row["difference"]) == ("a", "b", pytest.approx(expected))
    assert "different samples" in compare(other[1:], status=2)
    assert "differ in the label" in compare(other.assign(label=np.roll(other["label"], 1)), status=2)
    compare(other[10:], "--independent")
    assert short_names(["/r/abmil/predictions.csv", "/r/hila/predictions.csv"]) == ["abmil", "hila"]


def test_a_slide_that_the_labels_omit_does_not_borrow_its_siblings_subgroup(evaluate, tmp_path):
    FRAME[::2].assign(specimen="biopsy").to_csv(tmp_path / "labels.csv", index=False)
    assert (
        evaluate(FRAME, "--labels", tmp_path / "labels.csv", "--by", "specimen").at[("biopsy", "auc", "b"), "n"] == 60
    )


def test_subgroups_keep_the_cohorts_risk_groups_and_old_tables_go(evaluate, tmp_path):
    evaluate(FRAME, "--ppv", 0.6, "--refit-youden")
    time = np.arange(1, 41)
    evaluate(survival(time, time > 0, -time).frame().assign(stage=np.where(time < 15, "III", "I")), "--by", "stage")
    assert set(read_csv(tmp_path / "kaplan_meier.csv").query("group == 'III'")["risk_group"]) == {"high risk"}
    assert {path.stem for path in tmp_path.glob("*.csv")} == {
        "p",
        "metrics",
        "characteristics",
        "survival",
        "kaplan_meier",
    }
