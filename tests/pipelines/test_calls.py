"""One decision rule, and one positive class, from training to every table."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

import pulmo_ray
from pulmo_ray.slides.generate import generate_cohort
from tests.support import classified, read_csv, survival, toy_cohort


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A faint signal, with 60 patients to train on and 30 new ones. `low` sorts last, and is not the usual positive."""
    root = tmp_path_factory.mktemp("calls")
    store, labels = toy_cohort(root, patients=90, signal=1.0)
    rows = read_csv(labels).assign(label=lambda rows: rows["label"].map({"tumour": "high", "benign": "low"}))
    rows[:60].to_csv(root / "old.csv", index=False)
    rows[60:].to_csv(root / "new.csv", index=False)
    task = {"labels": root / "old.csv", "aggregator": "abmil", "epochs": 3, "folds": 3}
    pulmo_ray.train(store, target="label", positive="low", out=root / "classes", **task)
    pulmo_ray.train(store, time="months", out=root / "survival", **task)
    return root


def overall(path):
    return read_csv(path).query("group == 'all' and `class` == 'overall'").set_index("metric")["value"]


def test_every_table_scores_the_models_own_call_of_its_positive_class(root, pulmo, tmp_path):
    flags = "--model", root / "classes", "--labels", root / "new.csv", "--no-heatmaps"
    printed = pulmo("predict", root / "store", *flags, "--out", tmp_path / "new").out
    for folder in (root / "classes", tmp_path / "new"):
        table = read_csv(folder / "predictions.csv")
        assert ((table["call"] == "low") == (table["prob_low"] >= table["threshold"])).all()
        assert ((table["call"] == "low") != (table["prob_low"] > 0.5)).any(), "the two rules must differ somewhere"
        pulmo("evaluate", folder / "predictions.csv", "--out", tmp_path / "scores")
        scores, is_right = overall(tmp_path / "scores/metrics.csv"), table["call"] == table["label"]
        for metric, rows in {"sensitivity": table["label"] == "low", "npv": table["call"] == "high"}.items():
            assert scores[metric] == pytest.approx(is_right[rows].mean())
    assert f"AUC {scores['auc']:.3f}" in printed and f"Calling low: sensitivity {scores['sensitivity']:.3f}" in printed
    pulmo("evaluate", root / "classes/predictions.csv", "--out", tmp_path / "scores")
    pd.testing.assert_series_equal(overall(tmp_path / "scores/metrics.csv"), overall(root / "classes/metrics.csv"))
    pulmo("evaluate", tmp_path / "new/predictions.csv", "--threshold", 0, "--out", tmp_path / "scores")
    assert overall(tmp_path / "scores/metrics.csv")[["sensitivity", "specificity"]].tolist() == [1, 0]


@pytest.mark.parametrize("aggregator", ["abmil", "auto"])
def test_a_folds_calls_do_not_depend_on_its_test_labels(root, pulmo, tmp_path, aggregator):
    read_csv(root / "classes/splits.csv").query("fold == 0").to_csv(tmp_path / "split.csv", index=False)
    options = {"target": "label", "positive": "low", "aggregator": aggregator, "epochs": 3}
    pulmo_ray.train(
        root / "store", labels=root / "old.csv", splits=tmp_path / "split.csv", out=tmp_path / "a", **options
    )
    before, labels = read_csv(tmp_path / "a/predictions.csv"), read_csv(root / "old.csv")
    labels.loc[labels["slide_id"].isin(before["sample_id"]), "label"] = "high"
    labels.to_csv(tmp_path / "changed.csv", index=False)
    flags = (
        "--target",
        "label",
        "--positive",
        "low",
        "--aggregator",
        aggregator,
        "--epochs",
        3,
        "--splits",
        tmp_path / "split.csv",
    )
    printed = pulmo(
        "train", root / "store", "--labels", tmp_path / "changed.csv", *flags, "--out", tmp_path / "run"
    ).out
    assert printed.startswith(
        "Target label: 60 samples of 60 patients. Classes: high 40, low 20.\nPositive class: low."
    )
    after = read_csv(tmp_path / "run/predictions.csv").query("fold == 0")
    pd.testing.assert_frame_equal(before.drop(columns="label"), after.drop(columns="label"))


def test_risks_are_centred_for_each_fold_and_for_their_mean(root, tmp_path):
    tested = read_csv(root / "survival/predictions.csv")
    options = {"model": root / "survival", "no_heatmaps": True, "out": tmp_path}
    mean, one = (pulmo_ray.predict(root / "store", fold=fold, **options).table for fold in (None, 2))
    for table in (tested, mean, one):
        assert ((table["call"] == "high risk") == (table["risk"] > 0)).all() and 0.3 < (table["risk"] > 0).mean() < 0.7
    both = tested.query("fold == 2").merge(one, on="sample_id")
    np.testing.assert_allclose(both["risk_x"], both["risk_y"], atol=1e-5)


def test_risk_groups_are_the_calls_and_the_direction_is_stated(pulmo, tmp_path):
    time = np.arange(1, 41)
    table = (
        survival(time, time > 0, time).frame().assign(call=np.where((time > 30) | (time == 5), "high risk", "low risk"))
    )
    table.to_csv(tmp_path / "p.csv", index=False)
    printed = pulmo("evaluate", tmp_path / "p.csv", "--out", tmp_path).out
    assert (
        "11 of 40 patients are called high risk" in printed
        and read_csv(tmp_path / "survival.csv")["hazard_ratio"][0] < 1
    )
    assert "events later, which is the wrong way round" in (tmp_path / "report.html").read_text()


def test_a_model_that_never_calls_a_mutant(pulmo, tmp_path):
    table = classified(np.arange(40) % 4 == 0, np.linspace(0, 0.4, 40)).frame()
    table = table.replace({"label": {"a": "WT", "b": "mut"}}).rename(
        columns={"prob_a": "prob_WT", "prob_b": "prob_mut"}
    )
    table[table.columns[::-1]].to_csv(tmp_path / "p.csv", index=False)
    assert "Calling mut: sensitivity 0.000 (0 of 10)" in pulmo("evaluate", tmp_path / "p.csv", "--out", tmp_path).out
    scores = overall(tmp_path / "metrics.csv")
    assert scores[["sensitivity", "specificity", "npv"]].tolist() == [0, 1, 0.75] and np.isnan(scores["ppv"])


def test_with_one_site_to_a_fold_the_headline_lies_among_the_sites(root, tmp_path):
    task = {"labels": root / "old.csv", "target": "label", "epochs": 2, "resamples": 100, "permutations": 100}
    pulmo_ray.sweep(root / "store", aggregator=["mean", "abmil"], holdout_by="site", by="site", out=tmp_path, **task)
    aucs = (
        read_csv(tmp_path / "metrics.csv").query("metric == 'auc' and `class` == 'overall'").set_index("group")["value"]
    )
    assert aucs["all"] == pytest.approx(aucs[["A", "B", "C"]].mean())
    assert read_csv(tmp_path / "baselines.csv").set_index("model").at["site alone", "value"] == 0.5
    for table in ("predictions", "baselines/site_alone", "configurations/toy_mean"):
        assert set(read_csv(tmp_path / f"{table}.csv")["positive"]) == {"high"}


@pytest.mark.parametrize(
    "flags",
    [
        "--time a --time b",
        "--target a --folds 2 --folds 3",
        "--target a --aggregator hila --setting high=0.1 --setting high=0.2",
    ],
)
def test_no_repeated_flag_drops_a_value(pulmo, flags):
    assert "twice" in pulmo("train", "store", "--labels", "x.csv", "--out", "out", *flags.split(), status=2).err


def test_training_slides_that_were_exported_and_imported_are_not_new(cohort, tiny, pulmo, tmp_path):
    pulmo_ray.extract(cohort / "slides", encoder=tiny, out=tmp_path / "store")
    task = {"target": "pattern", "aggregator": "mean", "folds": 2, "epochs": 1}
    pulmo_ray.train(tmp_path / "store", labels=cohort / "labels.csv", out=tmp_path / "run", **task)
    for path in pulmo_ray.export_features(tmp_path / "store", out=tmp_path / "h5").table["path"]:
        with h5py.File(shutil.move(path, path.replace("/G0", "/X0")), "r+") as file:
            file.attrs.clear()
    pulmo_ray.import_features(tmp_path / "h5", encoder="theirs", out=tmp_path / "back")
    (tmp_path / "x.csv").write_text((cohort / "labels.csv").read_text().replace("G0", "X0"))
    flags = "--labels", tmp_path / "x.csv", "--assume-recipe", "--encoder", "theirs", "--cohort", "other"
    refusal = pulmo(
        "predict", tmp_path / "back", "--model", tmp_path / "run", *flags, "--out", tmp_path / "out", status=2
    )
    assert "16 slides, by their content" in refusal.err


def test_a_study_takes_equal_ids_for_one_patient_unless_told(cohort, tiny, pulmo, tmp_path):
    generate_cohort(str(tmp_path / "b"), 6, 4, seed=1, prefix="g-")
    text = f"""
out: out
cohorts:
  development: {{slides: {cohort}/slides, labels: {cohort}/labels.csv}}
  other: {{slides: b/slides, labels: b/labels.csv}}
encoders: [{tiny}]
tasks:
  pattern: {{target: pattern, positive: glandular, aggregators: [mean], folds: 2, epochs: 1, resamples: 100}}
"""
    (study := tmp_path / "study.yaml").write_text(text)
    assert "also has 6 patients, by their ids" in pulmo("run", study, status=2).err
    study.write_text(text.replace("b/labels.csv", "b/labels.csv, ids_coincide: true"))
    pulmo("run", study)
    external = tmp_path / "out/tasks/pattern/external/other"
    called = read_csv(external / "predictions.csv").query("label == 'glandular'")["call"]
    assert overall(external / "metrics.csv")["sensitivity"] == pytest.approx((called == "glandular").mean())
    study.write_text(text.replace("  other: {slides: b/slides, labels: b/labels.csv}", ""))
    pulmo("run", study)
    assert not external.exists() and not (tmp_path / "out/figures/pattern/other").exists()
