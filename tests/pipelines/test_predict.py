import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save
from torch import nn

import pulmo_ray
from pulmo_ray.base import storage
from pulmo_ray.base.records import Recipe
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.features.shard import Shard, write_shard
from pulmo_ray.features.store import Store
from pulmo_ray.inference.cache import PredictionCache
from pulmo_ray.inference.models import read_models
from pulmo_ray.inference.recipes import require_recipe
from pulmo_ray.mil.card import Architecture, read_folder, write_folder
from pulmo_ray.mil.model import Model
from pulmo_ray.pipelines.runtime.resources import Layout
from pulmo_ray.pipelines.runtime.warm import WarmPool
from pulmo_ray.slides.generate import generate_cohort, write_svs
from tests.support import in_browser, make_slide, read_csv, save_timm_folder, section, shards_of, toy_cohort, write_scn


@pytest.fixture(scope="module")
def run(cohort, tiny, tmp_path_factory):
    """Its labels.csv gives each patient two slides, which are one bag."""
    root, labels = tmp_path_factory.mktemp("predict"), read_csv(cohort / "labels.csv")
    labels.assign(patient_id=[f"P{n % 8}" for n in range(16)]).to_csv(root / "labels.csv", index=False)
    pulmo_ray.extract(cohort / "slides", encoder=tiny, out=root / "store")
    options = {"target": "pattern", "bag": "patient", "aggregator": "abmil", "folds": 2, "epochs": 3, "ppv": 0.9}
    pulmo_ray.train(root / "store", labels=root / "labels.csv", out=root / "run", **options)
    return root


@pytest.fixture
def predict(pulmo, run, tmp_path):
    def call(slides, *flags, model=run / "run/model", out=tmp_path / "out", status=0):
        return pulmo("predict", slides, "--model", model, "--out", out, *flags, status=status)

    return call


def test_a_folds_model_on_raw_slides_gives_its_out_of_fold_predictions(
    cluster, predict, run, cohort, bucket, pulmo, tmp_path
):
    expected = read_csv(run / "run/predictions.csv").query("fold == 1").reset_index(drop=True)
    where = "patient_id=" + ",".join(expected["patient_id"])
    predict(cohort / "slides", "--fold", 1, "--labels", run / "labels.csv", "--where", where, out=bucket)
    (tmp_path / "p.csv").write_bytes(storage.read(f"{bucket}/predictions.csv"))
    found = read_csv(tmp_path / "p.csv")
    pd.testing.assert_frame_equal(found.drop(columns="triage"), expected.drop(columns="fold"), atol=1e-3)
    assert "4 samples of 4 patients" in pulmo("evaluate", tmp_path / "p.csv", "--out", tmp_path / "scores").out
    assert len(storage.list_files(f"{bucket}/heatmaps")) == 16


def test_whom_the_model_has_seen_is_refused(predict, run, cohort, tmp_path):
    assert "by their ids" in predict(cohort / "slides", "--labels", run / "labels.csv", status=2).err
    assert "by their content" in predict(run / "store", "--labels", cohort / "labels.csv", status=2).err
    generate_cohort(str(other := tmp_path / "b"), 2, 4, seed=5)
    (other / "labels.csv").write_text("slide_id,patient_id,pattern\nG000-1,P0,SOLID\nG001-1,P1,solid\n")
    flags = other / "slides", "--labels", other / "labels.csv"
    assert "2 patients, by their ids" in predict(*flags, status=2).err
    predict(*flags, "--cohort", "hospital_b")
    assert list(read_csv(tmp_path / "out/predictions.csv")["label"]) == ["solid", "solid"]
    assert "by their ids" in predict(*flags, "--cohort", "development", status=2).err
    (other / "labels.csv").write_text("slide_id,patient_id,pattern\nG000-1,X,papillary\n")
    assert "no class 'papillary'" in predict(*flags, status=2).err


def test_a_tcga_patient_is_known_in_any_table(pulmo, tmp_path):
    store, labels = toy_cohort(tmp_path, patients=12, slides=2)
    rows = read_csv(labels).assign(patient_id=lambda rows: "TCGA-AA-0" + rows["patient_id"])
    rows[::2].to_csv(labels)
    rows[1::2].to_csv(tmp_path / "second.csv")
    pulmo(
        "train", store, "--labels", labels, "--target", "label", "--folds", 2, "--epochs", 1, "--out", tmp_path / "run"
    )
    flags = "--model", tmp_path / "run", "--labels", tmp_path / "second.csv", "--cohort", "b", "--out", tmp_path / "out"
    assert "by TCGA barcode" in pulmo("predict", store, *flags, status=2).err


def test_the_patient_column_of_training_is_used_again(pulmo, tmp_path):
    store, labels = toy_cohort(tmp_path, patients=12, slides=2)
    rows = read_csv(labels).rename(columns={"patient_id": "person"})
    rows.assign(case_id=rows.index + 100, kind=rows.index % 2).to_csv(labels, index=False)
    flags = "--target", "label", "--patient-col", "person", "--folds", 2, "--epochs", 1, "--aggregator", "mean"
    pulmo("train", store, "--labels", labels, "--where", "kind=0", *flags, "--out", tmp_path / "run")
    flags = "--model", tmp_path / "run", "--labels", labels, "--where", "kind=1", "--out", tmp_path / "out"
    assert "by their ids" in pulmo("predict", store, *flags, status=2).err


def test_a_marker_in_the_far_corner_of_an_offset_slide(predict, run, tiny, tmp_path):
    """The model is built to attend to whatever is like the marker."""
    pixels = np.tile(section()[768:1024, 768:1024], (4, 9, 1))
    pixels[-256:, -256:] = pixels[-256:, -256:] * (0.8, 0.5, 0.8)
    pulmo_ray.extract(slide := write_scn(tmp_path / "a.scn", pixels), encoder=tiny, out=tmp_path / "store")
    shard, card = shards_of(tmp_path / "store")["a"], read_folder(str(run / "run/model"))[0]
    embeddings = torch.from_numpy(shard.embeddings).float()
    state = {name: torch.zeros_like(value) for name, value in Model(card).state_dict().items()}
    state["centre"], state["gain"] = embeddings[0].clone(), torch.ones(32)
    state["net.feature.0.weight"][0] = embeddings[-1] - embeddings[0]
    state["net.attention.0.weight"][0, 0] = state["net.attention.2.weight"][0, 0] = 3
    write_folder(str(tmp_path / "model"), [save(state)], **card.model_dump(exclude={"weights", "fold_rules"}))
    predict(slide, model=tmp_path / "model")

    tiles = json.loads((tmp_path / "out/heatmaps/a.geojson").read_text())["features"]
    best = max(tiles, key=lambda tile: tile["properties"]["measurements"]["attention"])
    assert len(tiles) == 36 and best["properties"]["objectType"] == "tile"
    assert best["geometry"]["coordinates"] == [[[2048, 768], [2304, 768], [2304, 1024], [2048, 1024], [2048, 768]]]
    image = Image.open(tmp_path / "out/heatmaps/a.png")
    width, height = json.loads(image.info["pulmo"])["size"]
    centres = np.asarray(image)[((np.arange(4) + 0.5) * height / 4).astype(int)][
        :, ((np.arange(9) + 0.5) * width / 9).astype(int)
    ]
    assert np.argwhere(centres[..., 0].astype(int) > centres[..., 2] + 20).tolist() == [[3, 8]]
    first = np.asarray(Image.open(tmp_path / "out/top_tiles/a.jpg"))[:160, :160].mean(axis=(0, 1))
    np.testing.assert_allclose(first, pixels[-256:, -256:].mean(axis=(0, 1)), atol=3)


def test_several_models_share_features_and_bad_slides_say_why(predict, run, cohort, tmp_path, monkeypatch):
    card, files = read_folder(str(run / "run/model"))
    design = Architecture(aggregator="mean", settings={}, width=32, outputs=4, task="survival")
    facts = {"encoder_folder": card.encoder_folder, "thresholds": {"risk": -9}}
    write_folder(
        str(tmp_path / "risk/model"),
        [save(Model(design).state_dict())],
        **design.model_dump(),
        **facts,
        recipe=card.recipe,
    )
    wider = card.model_dump(exclude={"weights"}) | {"recipe": card.recipe.model_copy(update={"tile_um": 256.0})}
    write_folder(str(tmp_path / "wide/model"), files, **wider)
    shutil.copytree(run / "run/model", tmp_path / "first/model")
    make_slide(tmp_path / "slides/=a <b> #1.svs")
    write_svs(str(tmp_path / "slides/glass.svs"), np.full((1024, 1024, 3), 243, np.uint8), 0.5)
    (tmp_path / "slides/torn.svs").write_bytes(b"II*\0")
    arguments = tmp_path / "slides", "--model", tmp_path / "risk", "--model", tmp_path / "wide"
    done = predict(*arguments, model=tmp_path / "first", status=1)
    assert "No prediction for glass: no tissue found" in done.out and "failed: torn" in done.err
    out = tmp_path / "out"
    assert len(list((out / "stores").iterdir())) == 2 and not (out / "risk/heatmaps").exists()
    assert read_csv(out / "risk/predictions.csv")[["sample_id", "call"]].values.tolist() == [
        ["'=a <b> #1", "high risk"]
    ]
    counts = [
        len(json.loads((out / name / "heatmaps/=a <b> #1.geojson").read_text())["features"])
        for name in ("first", "wide")
    ]
    assert counts[0] == 12 > counts[1] and (read_csv(out / "timings.csv").iloc[0, 2:] > 0).all()
    monkeypatch.setattr(PredictionCache, "collect", None)
    predict(*arguments, model=tmp_path / "first", status=1)
    seen = in_browser(out / "report.html", tmp_path)
    assert "=a <b> #1" in seen["text"] and "no tissue found" in seen["text"] and len(seen["widths"]) == 4


def test_other_recipes_are_refused(predict, run, cohort, tmp_path):
    slide, card = cohort / "slides/G000-1.svs", read_folder(str(run / "run/model"))[0]
    shard = shards_of(run / "store")["G000-1"]

    def store_of(name, recipe):
        moved = Shard(shard.info.model_copy(update={"recipe": recipe}), shard.embeddings, None, None)
        write_shard(Store(str(tmp_path / name)).shard_url(recipe.encoder, "G000-1"), moved)
        return tmp_path / name

    assert (
        "tile_um is 64.0 there"
        in predict(store_of("a", card.recipe.model_copy(update={"tile_um": 64.0})), status=2).err
    )
    assert "weights is" in predict(slide, "--encoder", save_timm_folder(tmp_path / "other", 1), status=2).err
    assert "--tile-um: the recipe" in predict(slide, "--tile-um", 64, status=2).err
    imported = store_of("b", Recipe(encoder=card.recipe.encoder, imported_from="unknown", imported_width=32))
    assert "--assume-recipe" in predict(imported, status=2).err
    assert "G000-1 is" in predict(imported, "--assume-recipe").out
    assert "folds 0 to 1" in predict(slide, "--fold", 2, status=2).err
    assert "already has" in predict(slide, out=run / "run", status=2).err


def test_a_model_of_imported_features_needs_its_recipe_assumed(predict, run, cohort, tiny, tmp_path):
    card, files = read_folder(str(run / "run/model"))
    unknown = {"recipe": Recipe(encoder="theirs", imported_from="unknown", imported_width=32), "encoder_folder": None}
    write_folder(str(model := tmp_path / "model"), files, **card.model_dump(exclude={"weights"}) | unknown)
    slide = cohort / "slides/G000-1.svs"
    assert "--assume-recipe" in predict(slide, "--encoder", tiny, model=model, status=2).err
    assert "G000-1 is" in predict(slide, "--encoder", tiny, "--assume-recipe", model=model).out


def test_watching_answers_each_slide_once_when_it_is_whole(cluster, run, cohort, tmp_path, capsys):
    (inbox := tmp_path / "inbox").mkdir()
    options = {"model": run / "run/model", "out": tmp_path / "out", "watch": True, "settle": 2, "until_idle": 4}
    data = (cohort / "slides/G000-1.svs").read_bytes()

    def scanner():
        while not (tmp_path / "out/report.html").exists():
            time.sleep(0.1)
        (inbox / "a-torn.svs").write_bytes(data[:999])
        with open(inbox / "slow.svs", "wb", buffering=0) as file:
            for part in np.array_split(np.frombuffer(data, np.uint8), 3):
                file.write(part)
                time.sleep(0.7)

    with ThreadPoolExecutor() as pool:
        pool.submit(scanner)
        outcome = pulmo_ray.predict(inbox, **options)
    assert list(outcome.table["sample_id"]) == ["slow"] and [f.split(":")[0] for f in outcome.failures] == ["a-torn"]
    assert capsys.readouterr().out.count("slow: ") == 1

    drawn = (tmp_path / "out/heatmaps/slow.png").stat().st_mtime_ns
    shutil.copy(cohort / "slides/G001-1.svs", inbox)
    again = pulmo_ray.predict(inbox, **options | {"settle": 0, "until_idle": 0})
    assert list(again.table["sample_id"]) == ["G001-1", "slow"] and "slow: " not in capsys.readouterr().out
    assert (tmp_path / "out/heatmaps/slow.png").stat().st_mtime_ns == drawn
    batch = pulmo_ray.predict(run / "store", model=options["model"], out=tmp_path / "batch", no_heatmaps=True).table
    np.testing.assert_allclose(again.table["prob_solid"], batch["prob_solid"][[1, 0]], atol=1e-3)


def test_a_watch_with_another_model_answers_earlier_slides_anew(run, cohort, tmp_path):
    options = {"model": run / "run/model", "out": tmp_path / "out", "no_heatmaps": True}
    before = pulmo_ray.predict(cohort / "slides/G000-1.svs", fold=0, **options).table
    (tmp_path / "inbox").mkdir()
    after = pulmo_ray.predict(tmp_path / "inbox", fold=1, watch=True, until_idle=0, **options).table
    assert list(after["sample_id"]) == ["G000-1"] and after["prob_solid"].item() != before["prob_solid"].item()


@pytest.mark.parametrize("victim", ["reader", "actor"])
def test_a_warm_pool_outlives_a_killed_worker(cluster, tmp_path, victim):
    def dying(role, value):
        if role == victim and value == 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    def read(count):
        return (dying("reader", value) for value in range(count))

    with WarmPool(
        lambda: read, Layout("cpu", 1, 1, 0.5, 0, 1, 0.5), lambda: lambda value: dying("actor", value)
    ) as pool:
        assert set(pool.stream(lambda: [9])) == set(range(9)) and (tmp_path / "killed").exists()


def test_a_released_head_converts_and_gives_its_own_outputs(run, pulmo, tmp_path):
    head = nn.ModuleDict(
        {
            "feature": nn.Sequential(nn.Linear(2560, 512), nn.ReLU()),
            "attention": nn.Sequential(nn.Linear(512, 128), nn.Tanh(), nn.Linear(128, 1)),
            "classifier": nn.Sequential(nn.Linear(512, 2)),
        }
    )
    torch.save({"state_dict": head.state_dict(), "epoch": 3}, path := tmp_path / "head.pth.tar")
    assert "needs a name" in pulmo("convert", path, "--classes", "a,b,c", "--out", tmp_path / "model", status=2).err
    assert "uni gives 1024" in pulmo("convert", path, "--encoder", "uni", "--out", tmp_path / "model", status=2).err
    pulmo("convert", path, "--classes", "LUAD,LUSC", "--out", tmp_path / "model")
    recipe = read_folder(str(tmp_path / "model"))[0].recipe
    assert recipe.tiling == "paper"
    config = PredictConfig(slides="a", model=tmp_path / "model", out="b", encoder="virchow2")
    with pytest.raises(pulmo_ray.InputError, match="encoder is virchow2"):
        require_recipe(read_models(config)[0], recipe.model_copy(update={"encoder": "virchow2"}), "a", config)
    assert "trained model" in pulmo("convert", path, "--out", run / "run/model", status=2).err
    (tmp_path / "pt_files").mkdir()
    torch.save(tiles := (9 * torch.randn(30, 2560)).half().float(), tmp_path / "pt_files/a.pt")
    pulmo("import", tmp_path / "pt_files", "--encoder", "pulmofoundation", "--out", tmp_path / "store")
    pulmo("predict", tmp_path / "store", "--model", tmp_path / "model", "--assume-recipe", "--out", tmp_path / "out")
    hidden = head["feature"](tiles)
    expected = head["classifier"](head["attention"](hidden).softmax(0).T @ hidden).softmax(1)[0, 1].item()
    assert read_csv(tmp_path / "out/predictions.csv")["prob_LUSC"].item() == pytest.approx(expected, abs=1e-5)
