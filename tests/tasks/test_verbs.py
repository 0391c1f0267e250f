"""Every kind of task, through every verb."""

import numpy as np
import pandas as pd
import pytest
import yaml

import pulmo_ray
from pulmo_ray.features import bags
from pulmo_ray.tasks.registry import TASKS
from tests.support import read_csv, write_store

OUTCOMES = {
    "classification": {"target": "marker"},
    "ordinal": {"target": "grade", "order": "low,mid,high"},
    "survival": {"time": "months", "event": "died"},
    "regression": {"target": "percent", "kind": "regression"},
}
QUICK = {"aggregator": "mean", "folds": 3}


def write_cohort(folder, prefix, patients, seed):
    """Every outcome is the sum of what the tiles show and of age."""
    rng = np.random.default_rng(seed)
    seen, age = rng.normal(size=(2, patients))
    ids, score = [f"{prefix}{n:03d}" for n in range(patients)], seen + age + rng.normal(0, 0.3, patients)
    write_store(folder / prefix, {name: rng.normal(size=(6, 8)) + own for name, own in zip(ids, seen, strict=True)})
    columns = {
        "marker": np.where(score > 0, "mutant", "wild"),
        "grade": np.array(["low", "mid", "high"])[np.digitize(score, [-0.6, 0.6])],
        "percent": (50 + 10 * score).round(1),
        "months": np.ceil(300 * np.exp(-score)),
        "died": (rng.random(patients) < 0.8) * 1,
        "age": (65 + 8 * age).round(),
        "sex": rng.choice(["F", "M"], patients),
        "rare": np.where(np.arange(patients) % 4, (seen > 0.8) * 1, "pending"),
    }
    pd.DataFrame({"slide_id": ids, "patient_id": ids, **columns}).to_csv(folder / f"{prefix}.csv", index=False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_cohort(folder := tmp_path_factory.mktemp("kinds"), "A", 90, 0)
    write_cohort(folder, "B", 40, 1)
    return folder


@pytest.fixture(autouse=True)
def in_root(root, monkeypatch):
    monkeypatch.chdir(root)


def headline(table, kind):
    rows = table[(table["metric"] == TASKS[kind].headline) & (table["class"] == "overall")]
    return rows.iloc[0]


@pytest.mark.parametrize("kind", TASKS)
def test_train_fuse_predict_evaluate_and_compare(kind, tmp_path):
    options = OUTCOMES[kind] | QUICK | {"labels": "A.csv"}
    plain = pulmo_ray.train("A", out=tmp_path / "plain", **options)
    fused = pulmo_ray.train("A", covariates=["age", "sex"], fuse=True, out=tmp_path / "fused", **options)
    assert TASKS[kind].chance < headline(plain.table, kind)["low"]
    assert headline(plain.table, kind)["value"] + 0.05 < headline(fused.table, kind)["value"]
    baselines = read_csv(tmp_path / "fused/baselines.csv").set_index("model")
    assert baselines.at["images", "value"] == pytest.approx(headline(plain.table, kind)["value"])
    assert baselines.at["clinical alone", "p"] < 0.05 and "The images add" in fused.summary

    tables = [tmp_path / name / "predictions.csv" for name in ("fused", "plain")]
    again = pulmo_ray.evaluate(tables[0], labels="A.csv", by="sex", resamples=100, out=tmp_path / "evaluated")
    np.testing.assert_allclose(again.table.loc[again.table["group"] == "all", "value"], fused.table["value"])
    assert (tmp_path / f"evaluated/figures/{TASKS[kind].figures[0]}.svg").exists()
    tests = pulmo_ray.compare(tables, resamples=100, permutations=100, out=tmp_path / "compared").table
    assert headline(tests, kind)["difference"] == pytest.approx(baselines.at["images", "difference"])

    # With no outcome in the table, a fold's model gives its own out-of-fold predictions.
    read_csv("A.csv")[["slide_id", "patient_id", "age", "sex"]].to_csv(tmp_path / "new.csv", index=False)
    new = pulmo_ray.predict("A", model=tmp_path / "fused", labels=tmp_path / "new.csv", fold=1, out=tmp_path / "new")
    expected = read_csv(tables[0]).query("fold == 1").set_index("sample_id")
    found = new.table.set_index("sample_id").loc[expected.index].drop(columns=["unfamiliar", "distance"])
    pd.testing.assert_frame_equal(found, expected[found.columns], atol=1e-4, check_dtype=False)
    with pytest.raises(pulmo_ray.InputError, match=r"also takes age, sex.*--labels"):
        pulmo_ray.predict("B", model=tmp_path / "fused", out=tmp_path / "none")
    assert len(pulmo_ray.predict("B", model=tmp_path / "fused/model_of_images", out=tmp_path / "images").table) == 40


def test_a_study_of_every_kind_on_stores_of_features(tmp_path):
    tasks = {kind: options | {"covariates": "age", "fuse": True} for kind, options in OUTCOMES.items()}
    cohorts = {"development": {"features": "A", "labels": "A.csv"}, "other": {"features": "B", "labels": "B.csv"}}
    study = {"cohorts": cohorts, "tasks": tasks | {"genes": {"target": ["marker", "rare"]}}, **QUICK}
    with open("study.yaml", "w") as file:
        yaml.safe_dump(study | {"resamples": 100, "permutations": 100}, file)
    assert "3 trials" in pulmo_ray.run("study.yaml", out=tmp_path, dry_run=True).summary
    outcome = pulmo_ray.run("study.yaml", out=tmp_path)
    assert not outcome.failures and len(outcome.table) == 12 and (outcome.table["value"] > 0.6).all()
    assert (tmp_path / "figures/genes/panel.svg").exists()
    assert set(pulmo_ray.predict("B", model=tmp_path / "tasks/genes", out=tmp_path / "new").table["model"]) == {
        "marker",
        "rare",
    }
    assert "to run" not in pulmo_ray.run("study.yaml", out=tmp_path, dry_run=True).summary


def test_a_panel_decodes_each_bag_once_and_equals_separate_runs(pulmo, tmp_path, monkeypatch):
    monkeypatch.setenv("PULMO_CACHE", str(tmp_path / "cache"))
    decoded, read_shard = [], bags.read_shard
    monkeypatch.setattr(bags, "read_shard", lambda url: decoded.append(url) or read_shard(url))
    targets, common = ["marker", "rare", "sex"], ["train", "A", "--labels", "A.csv", "--aggregator", "mean"]
    pulmo(*common, *(f"--target={target}" for target in targets), "--out", tmp_path / "panel")
    assert len(decoded) == len(set(decoded)) == 90
    panel = read_csv(tmp_path / "panel/panel.csv").set_index("target")
    assert list(panel["n"]) == [90, 67, 90] and list(panel["p_adjusted"] < 0.05) == [True, True, False]
    assert ((panel["p"] < 0.05) == (panel["low"] > 0.5)).all()
    for target in targets:
        pulmo(*common, "--target", target, "--splits", tmp_path / "panel/splits.csv", "--out", tmp_path / target)
        alone, together = (tmp_path / folder / "predictions.csv" for folder in (target, f"panel/{target}"))
        assert alone.read_text() == together.read_text()
    pulmo("predict", "B", "--model", tmp_path / "panel", "--labels", "B.csv", "--out", tmp_path / "new")
    assert [len(read_csv(tmp_path / "new" / target / "predictions.csv")) for target in targets] == [40, 30, 40]
    assert "would overwrite" in pulmo(*common, "--target", "marker", "--out", tmp_path / "panel", status=2).err


def test_dates_give_what_their_times_give(tmp_path):
    rows = read_csv("A.csv").assign(surgery=pd.date_range("2010-01-01", periods=90, freq="5D"))
    rows.assign(end=rows["surgery"] + pd.to_timedelta(rows["months"], "D")).to_excel(tmp_path / "t.xlsx", index=False)
    for name, options in {"dates": {"time": "end", "start": "surgery"}, "times": {"time": "months"}}.items():
        pulmo_ray.train("A", labels=tmp_path / "t.xlsx", out=tmp_path / name, **options, **QUICK)
    assert (tmp_path / "dates/predictions.csv").read_text() == (tmp_path / "times/predictions.csv").read_text()


@pytest.mark.parametrize(("order", "cause"), [("low,high", "lacks mid"), ("low,med,high", "Did you mean 'mid'")])
def test_an_order_must_place_every_class(order, cause, tmp_path):
    with pytest.raises(pulmo_ray.InputError, match=cause):
        pulmo_ray.train("A", labels="A.csv", target="grade", order=order, out=tmp_path)


def test_another_tools_table_gets_its_order_from_the_flag(tmp_path):
    rows = pd.DataFrame({"patient_id": [*"abcdef"], "label": [*"xyzxyz"], "prob_z": [0, 0, 1, 0, 1, 1]})
    rows.assign(prob_x=[1, 0, 0, 1, 0, 0], prob_y=[0, 1, 0, 0, 0, 0]).to_csv(tmp_path / "p.csv", index=False)
    kappas = [
        pulmo_ray.evaluate(tmp_path / "p.csv", order=o, out=tmp_path / "e").table["value"][0]
        for o in ("x,y,z", "y,x,z")
    ]
    assert kappas == pytest.approx([8 / 9, 0.5])
