import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pulmo_ray
from pulmo_ray.crossval import plan
from pulmo_ray.crossval.scheduler import Scheduler
from pulmo_ray.features.bags import Bags
from pulmo_ray.mil.card import read_folder
from tests.support import in_browser, read_csv, shards_of, toy_cohort, write_store

SMALL = {"target": "label", "folds": 3, "epochs": 3, "learning_rate": 0.003, "permutations": 200, "resamples": 200}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Of the two encoders, one is noise."""
    root, rng = tmp_path_factory.mktemp("sweep"), np.random.default_rng(0)
    store, labels = toy_cohort(root, patients=36, signal=2)
    write_store(store, {name: rng.normal(size=(9, 8)) for name in shards_of(store)}, "noise")
    read_csv(labels).assign(age=lambda rows: 50 + 9 * rows["died"] + rng.integers(9, size=36)).to_csv(
        labels, index=False
    )
    pulmo_ray.sweep(
        store, labels=labels, aggregator=["mean", "abmil"], covariates="age", by="site", out=root / "out", **SMALL
    )
    return root


@pytest.fixture
def sweep(swept, tmp_path, monkeypatch):
    """Returns the outcome, and the trials that were run."""
    ran, run = [], Scheduler.run
    monkeypatch.setattr(Scheduler, "run", lambda self, trials, *rest: ran.extend(trials) or run(self, trials, *rest))

    def call(**options):
        ran.clear()
        options = SMALL | {"labels": swept / "labels.csv", "out": tmp_path / "out"} | options
        return pulmo_ray.sweep(swept / "store", **options), list(ran)

    return call


def test_each_fold_is_predicted_by_its_best_on_validation(swept):
    board, selection = (read_csv(swept / f"out/{name}.csv") for name in ("leaderboard", "selection"))
    assert list(board)[:7] == ["encoder", "aggregator", "validation", "test", "low", "high", "seconds"]
    assert board["validation"].is_monotonic_decreasing and board["encoder"][0] == "toy" and len(board) == 4
    predictions = read_csv(swept / "out/predictions.csv")
    for row in selection.itertuples():
        own = read_csv(swept / f"out/configurations/{row.encoder}_{row.aggregator}.csv")
        pd.testing.assert_frame_equal(predictions[predictions["fold"] == row.fold], own[own["fold"] == row.fold])
    card = read_folder(str(swept / "out/model"))[0]
    assert (card.recipe.encoder, card.aggregator) == tuple(board.iloc[0, :2])
    assert set(read_csv(swept / "out/comparisons.csv")["a"]) == {board["name"][0]}
    baselines = read_csv(swept / "out/baselines.csv").set_index("model")["value"]
    assert baselines["site alone"] < 0.65 < baselines["clinical alone"]
    assert min(baselines["images and clinical"], baselines["images, within sites"]) > 0.85
    events = EventAccumulator(str(swept / "out/tensorboard/toy_abmil/fold_0")).Reload()
    assert len(events.Scalars("val_loss")) == 3 and events.PluginTagToContent("hparams")


def test_a_trial_is_the_fit_of_train_and_the_page_opens(swept, tmp_path):
    options = {"labels": swept / "labels.csv", "target": "label", "folds": 3, "epochs": 3, "learning_rate": 0.003}
    pulmo_ray.train(swept / "store", encoder="toy", aggregator="abmil", out=tmp_path, **options)
    assert (tmp_path / "predictions.csv").read_bytes() == (swept / "out/configurations/toy_abmil.csv").read_bytes()
    seen = in_browser(swept / "out/report.html", tmp_path)
    assert len(seen["widths"]) >= 6 and all(seen["widths"]) and seen["overflow"] == 0
    assert "3-fold cross-validation" in seen["text"] and "nan" not in seen["text"].split()


def test_running_again_trains_only_what_is_new(sweep, swept, tmp_path):
    shutil.copytree(swept / "out", tmp_path / "out")
    assert sweep(aggregator=["abmil", "mean"])[1] == []
    assert (tmp_path / "out/predictions.csv").read_bytes() == (swept / "out/predictions.csv").read_bytes()
    ran = sweep(aggregator=["mean", "abmil", "dsmil"])[1]
    assert len(ran) == 6 and {trial.job.setup.design.aggregator for trial in ran} == {"dsmil"}


def test_test_labels_decide_nothing_in_their_fold(sweep, swept, tmp_path):
    labels, splits = read_csv(swept / "labels.csv"), read_csv(swept / "out/splits.csv")
    tested = labels["slide_id"].isin(splits.query("fold == 0 and role == 'test'")["sample_id"])
    labels.loc[tested, "label"] = labels["label"].map({"benign": "tumour", "tumour": "benign"})
    labels.to_csv(tmp_path / "flipped.csv", index=False)
    options = {name: value for name, value in SMALL.items() if name != "folds"} | {"splits": swept / "out/splits.csv"}
    pulmo_ray.sweep(
        swept / "store", labels=tmp_path / "flipped.csv", aggregator=["mean", "abmil"], out=tmp_path / "out", **options
    )
    ours, theirs = (read_csv(at / "out/predictions.csv").query("fold == 0")["prob_tumour"] for at in (tmp_path, swept))
    pd.testing.assert_series_equal(ours, theirs)


def test_pruning_leaves_the_survivors_as_they_would_have_been(sweep, swept, tmp_path):
    outcome, ran = sweep(aggregator=["mean", "abmil"], prune=1)
    assert sum(trial.until == 1 for trial in ran) == 12 and sum(trial.until is None for trial in ran) <= 6 + 2
    assert outcome.table["status"].str.startswith("pruned").any()
    for fold in range(3):
        assert (tmp_path / f"out/model/fold_{fold}.safetensors").read_bytes() == (
            swept / f"out/model/fold_{fold}.safetensors"
        ).read_bytes()
    again, ran = sweep(aggregator=["mean", "abmil"], prune=1)
    assert ran == [] and again.table.equals(outcome.table)


def test_a_failed_trial_is_reported_and_a_killed_one_is_tried_again(cluster, sweep, tmp_path, monkeypatch):
    class Fatal(Bags):
        def __call__(self, sample):
            if not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(sample)

    monkeypatch.setattr(plan, "Bags", Fatal)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    outcome, _ = sweep(encoder="toy", aggregator="abmil", space="learning_rate=1e-3,1e30", track="mlflow")
    assert outcome.table[["learning_rate", "status"]].values.tolist() == [[1e-3, "done"], [1e30, "failed"]]
    assert len(outcome.failures) == 3 and "diverged" in outcome.failures[0] and (tmp_path / "killed").exists()
    assert len(list((tmp_path / "mlruns").glob("*/*/metrics/validation"))) == 3


def test_a_setting_may_have_a_columns_name_and_earlier_files_go(sweep, swept, tmp_path):
    shutil.copytree(swept / "out", tmp_path / "out")
    board = sweep(encoder="toy", aggregator="hila", space="hila.high=0.2", setting="separation=0", epochs=1, folds=2)[
        0
    ].table
    assert board["hila.high"].item() == 0.2 and board["high"].item() > board["test"].item() - 1e-9
    files = {path.name for path in (tmp_path / "out").glob("[cb]*s/*.csv")}
    assert files == {"toy_hila_high=0.2.csv", "site_alone.csv", "linear_on_the_mean.csv"}


def test_survival(sweep):
    outcome, _ = sweep(
        target=None, time="months", encoder="toy", aggregator=["mean", "abmil"], covariates=["age", "site"]
    )
    assert "C-index" in outcome.summary and outcome.table["test"].notna().all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"space": "learning_rat=1"}, "Did you mean 'learning_rate'"),
        ({"space": "high=0.1,2", "aggregator": "hila"}, "high=2"),
        ({"covariates": "label"}, "the outcome itself"),
        ({"by": "sight"}, "Did you mean 'site'"),
        ({"aggregator": "chief"}, "pretrained on ctranspath"),
    ],
)
def test_bad_input_is_refused_before_any_trial(sweep, tmp_path, options, words):
    with pytest.raises(pulmo_ray.InputError, match=words):
        sweep(**options)
    assert not (tmp_path / "out/trials").exists()


def test_untidy_ages_and_a_footer_stop_nothing_and_nothing_stray_is_printed(pulmo, swept, tmp_path, caplog):
    labels = read_csv(swept / "labels.csv").astype(str)
    labels.loc[:1, "age"], labels.loc[3:, "died"] = [">89", "90+"], ["0"] * 28 + ["1"] * 5
    (tmp_path / "labels.csv").write_text(labels.to_csv(index=False) + "Total,36,,,,6,\n")
    flags = ["--time", "months", "--covariates", "age", "--encoder", "toy", "--folds", 3, "--epochs", 1]
    said = pulmo("sweep", swept / "store", "--labels", tmp_path / "labels.csv", *flags, "--out", tmp_path / "out")
    assert said.err == "" and "NaN" not in said.out + caplog.text and "Total" not in said.out
    assert "Time (months)" in (tmp_path / "out/figures/kaplan_meier.svg").read_text()


@pytest.mark.accept
def test_two_workers_give_what_one_gives_with_two_bags(cluster, sweep, tmp_path):
    options = {"encoder": "toy", "aggregator": "abmil", "folds": 2, "precision": "fp32"}
    sweep(batch=2, out=tmp_path / "one", **options)
    sweep(workers=2, out=tmp_path / "two", **options)
    pd.testing.assert_frame_equal(*(read_csv(tmp_path / n / "predictions.csv") for n in ("one", "two")), atol=1e-4)
