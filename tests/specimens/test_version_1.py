"""What the first release stored opens whole. write_version_1.py made the specimens."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load

import pulmo_ray
from pulmo_ray.encoders.network import load_network
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.features.shard import read_shard, write_shard
from pulmo_ray.mil.registry import AGGREGATORS
from tests.support import files_in, read_csv, shards_of

TASK = {"labels": "labels.csv", "where": "batch=old", "folds": 3, "epochs": 8, "precision": "fp32"}
TASK |= {"aggregator": "mean", "learning_rate": 0.02}
NEW = {"labels": "labels.csv", "where": "batch=new", "no_heatmaps": True}


@pytest.fixture
def unrevised(monkeypatch):
    """The specimens' fits are of `mean`, the smallest aggregator. Here it is a network, as the others still are."""
    monkeypatch.setitem(AGGREGATORS, "mean", replace(AGGREGATORS["mean"], revision=1, is_solver=False))


def written_at(*patterns):
    files = {path: path.stat().st_mtime_ns for pattern in patterns for path in Path().glob(pattern)}
    assert files
    return files


def probabilities(path):
    return read_csv(path).set_index("sample_id").filter(like="prob_")


def test_a_store_opens_with_every_tile(version_1):
    for store in ("imported", "adapted-store", "study/stores/development"):
        tiles = {name: len(shard.embeddings) for name, shard in shards_of(store).items()}
        assert tiles == read_csv(f"{store}/slides.csv").set_index("slide_id")["tiles"].to_dict()
    assert len(pulmo_ray.export_features("imported", out="h5").table) == 60


@pytest.mark.parametrize("name", ["binary", "grades"])
def test_a_model_keeps_its_probabilities_and_calls(version_1, name):
    expected = read_csv(f"{name}-predicted/predictions.csv")
    assert "are not marked" in pulmo_ray.predict("imported", model=name, out="again", **NEW).summary
    pd.testing.assert_frame_equal(read_csv("again/predictions.csv")[list(expected)], expected, atol=1e-6)


def test_a_survival_model_keeps_its_risks_and_gets_calls_by_training_again(version_1, unrevised):
    outcome = pulmo_ray.predict("imported", model="survival", out="again", **NEW)
    np.testing.assert_allclose(outcome.table["risk"], read_csv("survival-predicted/predictions.csv")["risk"], atol=1e-6)
    assert read_csv("again/predictions.csv")["call"].isna().all() and "its calls are empty" in outcome.summary
    fits = written_at("survival/progress/*")
    pulmo_ray.train("imported", time="months", event="died", out="survival", **TASK)
    calls = pulmo_ray.predict("imported", model="survival", out="again", **NEW).table["call"]
    assert written_at("survival/progress/*") == fits and 4 <= (calls == "high risk").sum() <= 8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"classes": ["WT", "mut"]}, "not in the order"),
        ({"thresholds": {"mut": float("nan")}}, "finite number"),
        ({"thresholds": {"mut": 7}}, "between 0 and 1"),
        ({"settings": {"depth": 3}}, "damaged"),
        ({"recipe": {"encoder": "../../up"}}, "cannot name a folder"),
    ],
)
def test_a_damaged_model_is_noticed_without_a_checksum(version_1, change, cause):
    card = Path("binary/model/model.json")
    card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(pulmo_ray.InputError, match=cause):
        pulmo_ray.predict("imported", model="binary", out="again")


def test_a_damaged_fit_is_noticed_without_a_checksum(version_1, unrevised):
    fit, model = Path("binary/progress/fold_1.safetensors"), files_in("binary/model")
    data = fit.read_bytes()
    weights = load(data)["model/gain"].numpy().tobytes()
    fit.write_bytes(data.replace(weights, bytes(len(weights))))
    pulmo_ray.train("imported", target="gene", positive="mut", out="binary", **TASK)
    torch.testing.assert_close(
        *(load(files["fold_1.safetensors"]) for files in (model, files_in("binary/model"))), atol=0.02, rtol=0
    )


def test_a_model_knows_its_patients_in_another_spelling(version_1):
    Path("respelt.csv").write_text("slide_id,patient_id,gene\nS050,p-7,mut\nS051,P051,WT\n")
    with pytest.raises(pulmo_ray.InputError, match="1 patient, by their ids: p-7"):
        pulmo_ray.predict("imported", model="binary", labels="respelt.csv", out="again")


def test_a_name_in_the_answers_cannot_leave_the_folder(version_1):
    answers = json.loads((path := Path("binary-predicted/answers.json")).read_text())
    answers["found"][""]["S048"]["pictures"] = ["../reads.csv", "../attention-predicted/heatmaps/H000-1.png"]
    path.write_text(json.dumps(answers))
    pulmo_ray.predict("imported", model="grades", out="binary-predicted", **NEW)
    assert Path("reads.csv").exists() and Path("attention-predicted/heatmaps/H000-1.png").exists()


@pytest.mark.parametrize("out", ["binary", "sweep", "study", "comparison", "binary-predicted", "analysis"])
def test_another_command_leaves_a_folder_alone(version_1, out):
    before = files_in(out)
    with pytest.raises(pulmo_ray.InputError, match="did not write"):
        pulmo_ray.evaluate("grades/predictions.csv", out=out)
    assert files_in(out) == before


def test_a_run_is_not_replaced_by_another_task(version_1):
    for out, cause in [("binary", "holds a model of gene"), ("sweep", "did not write")]:
        with pytest.raises(pulmo_ray.InputError, match=cause):
            pulmo_ray.train("imported", target="grade", out=out, **TASK)


def test_a_run_keeps_its_finished_folds(version_1, unrevised):
    fits, before = written_at("binary/progress/*"), probabilities("binary/predictions.csv")
    pulmo_ray.train("imported", target="gene", positive="mut", ppv=0.5, out="binary", **TASK)
    assert written_at("binary/progress/*") == fits
    pd.testing.assert_frame_equal(probabilities("binary/predictions.csv"), before)


def test_a_revised_aggregator_is_fitted_again(version_1):
    pulmo_ray.train("imported", target="gene", out="binary", **TASK)
    assert len(read_csv("binary/history.csv")) == 3
    assert len(pulmo_ray.predict("imported", model="binary", out="binary-predicted", **NEW).table) == 12


def test_a_half_done_fit_is_finished(version_1, unrevised):
    pulmo_ray.train("imported", target="gene", out="half-done", **TASK)
    expected = probabilities("binary/predictions.csv")
    pd.testing.assert_frame_equal(probabilities("half-done/predictions.csv"), expected, atol=0.01)


def test_a_sweep_keeps_its_trials(version_1, unrevised):
    trials, before = written_at("sweep/trials/*"), probabilities("sweep/predictions.csv")
    pulmo_ray.sweep("imported", target="gene", space="patience=1,5", prune=1, resamples=100, out="sweep", **TASK)
    assert written_at("sweep/trials/*") == trials
    pd.testing.assert_frame_equal(probabilities("sweep/predictions.csv"), before)


def test_a_study_goes_on_without_extracting_or_training(version_1, unrevised):
    work = written_at("study/stores/*/features/*/*", "study/tasks/pattern/trials/*")
    before = probabilities("study/tasks/pattern/external/hospital_b/predictions.csv")
    assert not pulmo_ray.run("study.yaml").failures
    assert written_at("study/stores/*/features/*/*", "study/tasks/pattern/trials/*") == work
    after = probabilities("study/tasks/pattern/external/hospital_b/predictions.csv")
    pd.testing.assert_frame_equal(after, before, atol=1e-6)


def test_extract_keeps_the_slides_whose_tiles_stay_and_does_the_others_again(version_1):
    store = "study/stores/development"
    [moved] = Path(store).glob("features/*/G003-1.parquet")
    shard = read_shard(str(moved))
    write_shard(str(moved), replace(shard, corners=shard.corners + 128))
    before = written_at(f"{store}/features/*/*")
    summary = pulmo_ray.extract("a/slides", encoder="tiny", out=store).summary
    assert "9 slides are kept" in summary and "1 slide is extracted again, with other tiles: G003-1" in summary
    assert [path for path, time in written_at(f"{store}/features/*/*").items() if time != before[path]] == [moved]
    np.testing.assert_array_equal(read_shard(str(moved)).corners, shard.corners)
    again = pulmo_ray.extract("a/slides", encoder="tiny", out=store).summary
    assert "Nothing new" in again and "tissue finder" not in again
    pulmo_ray.train(store, labels="a/labels.csv", target="pattern", aggregator="mean", folds=2, epochs=1, out="mixed")


def test_a_model_predicts_from_slides_into_its_earlier_folder(version_1):
    before = probabilities("attention-predicted/predictions.csv")
    pulmo_ray.predict("b/slides/H000-1.svs", model="attention", encoder="tiny", out="attention-predicted")
    pd.testing.assert_frame_equal(probabilities("attention-predicted/predictions.csv"), before, atol=1e-4)
    assert Path("attention-predicted/heatmaps/H000-1.png").exists()


@pytest.fixture
def adapter(version_1):
    """Its record names the base encoder by the path that it had when it was written."""
    record = Path("adapter/pretraining.json")
    record.write_text(record.read_text().replace("/tmp/specimens", str(version_1)))


def test_an_adapter_gives_the_features_that_it_gave(adapter):
    pulmo_ray.extract("b/slides", encoder="adapter", precision="fp32", out="again")
    expected = shards_of("adapted-store")
    for name, shard in shards_of("again").items():
        assert shard.info.recipe.weights == expected[name].info.recipe.weights
        np.testing.assert_allclose(shard.embeddings, expected[name].embeddings, atol=2e-3)


def test_pretraining_goes_on_from_its_checkpoint(adapter):
    from pulmo_ray.pipelines.pretrain.cutting import Cut

    cuts = [Cut.read(str(path.with_suffix(""))) for path in Path("adapter/tiles").glob("*.json")]
    assert sum(cut.tiles for cut in cuts) == read_csv("adapter/slides.csv")["tiles"].sum()
    weights, history = Path("adapter/adapter_model.safetensors").read_bytes(), read_csv("adapter/history.csv")
    for name in ("pretraining.json", "adapter_model.safetensors", "history.csv"):
        os.remove(f"adapter/{name}")
    pulmo_ray.pretrain("b/slides", encoder="tiny", steps=2, batch=2, prototypes=16, out="adapter")
    assert Path("adapter/adapter_model.safetensors").read_bytes() == weights
    pd.testing.assert_frame_equal(read_csv("adapter/history.csv"), history)


def test_the_other_commands_know_their_folders(version_1):
    shutil.copy("schedule/schedule.csv", "before.csv")
    pulmo_ray.readers_assign("readers.csv", cases="reads.csv", out="schedule")
    assert Path("schedule/schedule.csv").read_bytes() == Path("before.csv").read_bytes()
    assert len(pulmo_ray.readers_analyse("reads.csv", resamples=100, permutations=100, out="analysis").table)
    assert len(pulmo_ray.compare(["sweep/predictions.csv", "binary/predictions.csv"], out="comparison").table)
    assert not pulmo_ray.export_features("study/stores/hospital_b", out="exported").failures
    pulmo_ray.evaluate("survival/predictions.csv", resamples=100, out="evaluation")
    assert {path.stem for path in Path("evaluation").glob("*.csv")} == {
        "metrics",
        "characteristics",
        "survival",
        "kaplan_meier",
    }
    assert [path.name for path in Path("evaluation/figures").iterdir()] == ["kaplan_meier.svg"]


def test_an_adapter_is_scaled_by_its_own_alpha(adapter):
    def load():
        [encoder] = resolve_encoders(["adapter"])
        return encoder.digest, load_network(encoder).backbone.blocks[0].attn.qkv.weight

    base = load_network(resolve_encoders(["tiny"])[0]).backbone.blocks[0].attn.qkv.weight
    digest, weight = load()
    config = json.loads((path := Path("adapter/adapter_config.json")).read_text())
    path.write_text(json.dumps(config | {"lora_alpha": 1600}))
    other_digest, scaled = load()
    assert other_digest != digest and (weight != base).any()
    torch.testing.assert_close(scaled - base, 100 * (weight - base), atol=1e-6, rtol=1e-2)


def test_predicting_again_into_an_earlier_folder_gives_the_same(version_1):
    before = probabilities("binary-predicted/predictions.csv")
    pulmo_ray.predict("imported", model="binary", out="binary-predicted", **NEW)
    pd.testing.assert_frame_equal(probabilities("binary-predicted/predictions.csv"), before, atol=1e-6)
