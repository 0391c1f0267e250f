import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import pulmo_ray
from pulmo_ray.base import storage
from pulmo_ray.base.records import Bag
from pulmo_ray.cohort.overlap import hash_patient
from pulmo_ray.config.train import FitOptions
from pulmo_ray.crossval import grid, plan
from pulmo_ray.crossval.scheduler import Scheduler
from pulmo_ray.features.bags import Bags
from pulmo_ray.mil.aggregators.chief import Chief
from pulmo_ray.mil.card import read_folder
from pulmo_ray.mil.model import load_model
from pulmo_ray.mil.registry import AGGREGATORS
from tests.support import read_csv, shards_of, toy_cohort, write_store


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    store, labels = toy_cohort(root, slides=2)
    pulmo_ray.train(store, labels=labels, target="label", aggregator="abmil", folds=3, epochs=4, out=root / "out")
    return root


@pytest.fixture
def train(pulmo, run, tmp_path):
    def call(*flags, labels=run / "labels.csv", store=run / "store", out=tmp_path / "out", status=0):
        task = [] if "--time" in flags else ["--target", "label"]
        task += [] if "--aggregator" in flags else ["--aggregator", "abmil"]
        task += [] if "--epochs" in flags else ["--epochs", 4]
        return pulmo("train", store, "--labels", labels, *task, "--out", out, *flags, status=status)

    return call


def test_predictions_are_out_of_fold_and_the_model_reproduces_them(run):
    predictions, splits = read_csv(run / "out/predictions.csv"), read_csv(run / "out/splits.csv")
    assert list(predictions) == [
        "sample_id",
        "patient_id",
        "fold",
        "label",
        "prob_benign",
        "prob_tumour",
        "call",
        "positive",
        "threshold",
    ]
    assert len(predictions) == 60 == len(predictions.merge(splits[splits["role"] == "test"]))
    auc = roc_auc_score(predictions["label"] == "tumour", predictions["prob_tumour"])
    assert (
        read_csv(run / "out/metrics.csv").query("metric == 'auc_pooled'")["value"].iloc[-1] == pytest.approx(auc)
        and auc > 0.95
    )

    (card, files), shards = read_folder(str(run / "out/model")), shards_of(run / "store")
    models = [load_model(card, data, "") for data in files]
    for row in predictions.itertuples():
        model = models[row.fold]
        assert model.read_out(model.logits([Bag(shards[row.sample_id].embeddings)]))[0, 1] == pytest.approx(
            row.prob_tumour, abs=1e-5
        )
    assert hash_patient(card.salt, "007") in card.patients and "007" not in card.patients
    assert 0 < card.thresholds["tumour"] < 1


def test_a_test_folds_labels_do_not_touch_its_model(train, run, tmp_path):
    labels, splits = read_csv(run / "labels.csv"), read_csv(run / "out/splits.csv")
    tested = labels["slide_id"].isin(splits.query("fold == 0 and role == 'test'")["sample_id"])
    labels.loc[tested, "label"] = labels["label"].map({"benign": "tumour", "tumour": "benign"})
    labels.to_csv(tmp_path / "flipped.csv", index=False)
    train("--splits", run / "out/splits.csv", labels=tmp_path / "flipped.csv")
    same = [
        (run / name).read_bytes() == (tmp_path / name).read_bytes()
        for name in (f"out/model/fold_{k}.safetensors" for k in range(3))
    ]
    assert same == [True, False, False]


def test_running_again_fits_only_what_is_missing_or_changed(cluster, train, run, bucket, monkeypatch):
    train("--folds", 3, out=bucket)
    assert storage.read(f"{bucket}/predictions.csv") == (run / "out/predictions.csv").read_bytes()
    fitted, run = [], Scheduler.run
    monkeypatch.setattr(
        Scheduler,
        "run",
        lambda self, trials, *rest: fitted.append([t.fold for t in trials]) or run(self, trials, *rest),
    )
    storage.delete(f"{bucket}/progress/fold_1.safetensors")
    for flags in (["--folds", 3], ["--folds", 3], ["--folds", 2]):
        train(*flags, out=bucket)
    assert fitted == [[1], [0, 1]] and storage.stat(f"{bucket}/model/fold_2.safetensors") is None


def test_survival_joins_a_patients_slides(train, tmp_path):
    store, labels = toy_cohort(tmp_path, patients=90, slides=2)
    assert "C-index" in train("--time", "months", "--folds", 3, "--epochs", 15, store=store, labels=labels).out
    predictions = read_csv(tmp_path / "out/predictions.csv")
    assert list(predictions["sample_id"]) == list(predictions["patient_id"]) and len(predictions) == 90
    assert read_csv(tmp_path / "out/metrics.csv")["value"][0] > 0.65, "the groups alone give about 0.75"


@pytest.mark.accept
def test_two_workers_equal_one_with_two_bags_even_if_one_is_killed(cluster, train, tmp_path, monkeypatch):
    flags = ["--aggregator", "clam-sb", "--holdout", 0.2, "--precision", "fp32"]
    train(*flags, "--batch", 2, out=tmp_path / "one")

    class Fatal(Bags):
        calls = 0

        def __call__(self, sample):
            self.calls += 1
            if self.calls == 90 and torch.distributed.get_rank() == 1 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(sample)

    monkeypatch.setattr(plan, "Bags", Fatal)
    train(*flags, "--workers", 2, out=tmp_path / "two")
    assert (tmp_path / "killed").exists()
    one, two = (read_csv(tmp_path / name / "predictions.csv") for name in ("one", "two"))
    pd.testing.assert_frame_equal(one, two, atol=1e-4)
    one, two = (load_file(tmp_path / name / "model/fold_0.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(one["net.feature.0.weight"], two["net.feature.0.weight"], atol=2e-5, rtol=0)


def test_chief_needs_its_weights_and_its_encoder(train, tmp_path):
    assert "pretrained on ctranspath" in train("--aggregator", "chief", status=2).err
    store, labels = toy_cohort(tmp_path, patients=12, width=768, encoder="ctranspath")
    flags, where = ["--aggregator", "chief", "--holdout", 0.2], {"store": store, "labels": labels}
    assert "CHIEF_pretraining.pth" in train(*flags, **where, status=2).err
    state = {key: value for key, value in Chief(768, 2).state_dict().items() if not key.startswith("head.")}
    torch.save(state | {"organ_embedding": torch.ones(19, 768)}, tmp_path / "CHIEF_pretraining.pth")
    train(*flags, "--weights", tmp_path, **where)
    assert load_file(tmp_path / "out/model/fold_0.safetensors")["net.organ_embedding"].all()


def test_mixed_recipes_and_damaged_shards_are_refused(cluster, train, tmp_path):
    store, labels = toy_cohort(tmp_path, patients=12)
    path = store / "features/toy/003-0.parquet"
    data = bytearray(path.read_bytes())
    data[data.index(shards_of(store)["003-0"].embeddings.tobytes()[:16])] ^= 1
    path.write_bytes(data)
    assert "003-0.parquet is damaged" in train(store=store, labels=labels, status=2).err
    (write_store(tmp_path / "other", {"003-0": np.ones((3, 16))}, "else") / "features/else/003-0.parquet").replace(path)
    assert "another recipe: encoder" in train(store=store, labels=labels, status=2).err


def test_a_damaged_or_newer_model_is_refused(run, tmp_path):
    for file in (run / "out/model").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "fold_1.safetensors").write_bytes((tmp_path / "fold_0.safetensors").read_bytes())
    with pytest.raises(pulmo_ray.InputError, match=r"fold_1\.safetensors is damaged"):
        read_folder(str(tmp_path))
    (tmp_path / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(pulmo_ray.InputError, match="Upgrade"):
        read_folder(str(tmp_path))


def test_a_corrected_aggregator_is_fitted_again_and_a_new_option_changes_nothing(train, monkeypatch, tmp_path):
    def written():
        return (tmp_path / "out/progress/fold_0.safetensors").stat().st_mtime_ns

    class Extended(FitOptions):
        dropout: float | None = None

    train("--folds", 2, "--aggregator", "abmil")
    before = written()
    monkeypatch.setattr(grid, "FitOptions", Extended)
    train("--folds", 2, "--aggregator", "abmil")
    assert written() == before
    monkeypatch.setitem(AGGREGATORS, "abmil", replace(AGGREGATORS["abmil"], revision=99))
    train("--folds", 2, "--aggregator", "abmil")
    assert written() != before


def test_a_shard_of_another_width_is_named(train, tmp_path):
    store, labels = toy_cohort(tmp_path, patients=12)
    write_store(store, {"005-0": np.ones((3, 9))})
    assert "005-0.parquet has 9 values a tile" in train("--folds", 2, store=store, labels=labels, status=2).err


def test_an_unexpected_error_is_one_line_and_its_cause_is_in_the_log(train, monkeypatch, tmp_path):
    monkeypatch.setattr("pulmo_ray.crossval.results.out_of_fold", lambda *_: 1 / 0)
    said = train("--folds", 2, status=1).err
    assert "unexpected ZeroDivisionError" in said and "Traceback" not in said
    for path in (Path(said.partition("Log: ")[2].strip()), tmp_path / "out/.pulmo/train.log"):
        assert "in write_train_results" in path.read_text()
    assert "Traceback" in train("--folds", 2, "--verbose", status=1).err
