"""The functions on arrays and DataFrames, and plug-ins, against the commands."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import pulmo_ray
from pulmo_ray.base import plug_ins
from pulmo_ray.pipelines.runtime.session import IN_PROCESS
from tests.support import make_slide, read_csv, shards_of

HELPER = "def pooled(images):\n    return images.unfold(2, 56, 56).unfold(3, 56, 56).std((4, 5)).flatten(1)\n"
PLUG_INS = """
import torch
from lab_helper import pooled

class Texture(torch.nn.Module):
    pulmo = {"tile_um": 128}

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(48, 16)

    def forward(self, images):
        return self.linear(pooled(images))

class Softest(torch.nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.score, self.classifier = torch.nn.Linear(width, 1), torch.nn.Linear(width, outputs)

    def forward(self, tiles):
        attention = self.score(tiles)[:, 0].softmax(0)
        return self.classifier(attention @ tiles), attention
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory, cohort, tiny):
    pulmo_ray.extract(cohort / "slides", encoder=tiny, out=(root := tmp_path_factory.mktemp("api")) / "store")
    labels = read_csv(cohort / "labels.csv").set_index("slide_id")
    pulmo_ray.train(root / "store", labels=labels, target="pattern", folds=2, out=root / "run")
    return root


@pytest.mark.parametrize("mpp", [0.5, 0.25])
def test_arrays_are_those_of_the_commands(root, tiny, tmp_path, mpp):
    slide = make_slide(tmp_path / "a.svs", tiles=20, mpp=mpp)
    predicted = pulmo_ray.predict(pd.DataFrame({"path": [slide]}), model=root / "run", out=tmp_path / "out")
    stored, corners = pulmo_ray.load_features(next(tmp_path.glob("out/stores/*")), "a")

    tiles, xy = pulmo_ray.read_tiles(slide)
    batches = list(pulmo_ray.iter_tiles(slide, batch=7))
    assert tiles.shape[1] == 128 / mpp and [len(part) for part, _ in batches] == [7, 7, 6]
    np.testing.assert_array_equal(np.concatenate([part for part, _ in batches]), tiles)
    np.testing.assert_array_equal(xy, corners)
    np.testing.assert_allclose(features := pulmo_ray.embed(tiles, tiny), stored, atol=2e-3)

    model, order = pulmo_ray.load_model(root / "run/model"), np.random.default_rng(0).permutation(20)
    result, [row] = model(stored[order], xy[order]), predicted.read("predictions").to_dict("records")
    assert result.probabilities == pytest.approx([row[f"prob_{name}"] for name in model.classes], abs=1e-5)
    assert (result.call, result.row["unfamiliar"]) == (row["call"], row["unfamiliar"])
    attention = pd.read_parquet(tmp_path / "out/attention/a.parquet")["attention"]
    np.testing.assert_allclose(result.attention, attention[order], atol=1e-5)
    np.testing.assert_allclose(result.embedding, attention @ stored, atol=1e-4)
    for wrong in (features[:, :3], features[:0], features * np.nan):
        with pytest.raises(pulmo_ray.InputError):
            model(wrong)


def test_a_module_is_left_as_it_was_and_bad_ones_are_named():
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 5))
    tiles = np.full((2, 300, 300, 3), 255, np.uint8)
    white = (1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    for _ in range(2):
        np.testing.assert_allclose(pulmo_ray.embed(tiles, module)[0], module[2](white).detach(), atol=5e-3)
        assert module.training and module[2].weight.requires_grad
        module[2].reset_parameters()
    with pytest.raises(pulmo_ray.InputError, match=r"gives \[2, 3, 224, 224\]"):
        pulmo_ray.embed(tiles, torch.nn.Identity())
    with pytest.raises(pulmo_ray.InputError, match="uint8"):
        pulmo_ray.embed(tiles / 255, module)


def test_slide_embeddings_are_one_table(root, tmp_path):
    pulmo_ray.export_features(root / "store", layout="table", out=tmp_path)
    table, shards = pd.read_parquet(next(tmp_path.glob("slides_*.parquet"))), shards_of(root / "store")
    expected = [shards[name].embeddings.astype(float).mean(axis=0) for name in table["slide_id"]]
    assert len(table) == 16
    np.testing.assert_allclose(np.stack(table["embedding"]), expected, atol=1e-6)


def test_plug_ins_reach_rays_workers_and_a_model_never_imports_them_unasked(
    pulmo, cluster, cohort, tmp_path, monkeypatch
):
    def forget():
        plug_ins._given.clear()
        for name in ("lab_models", "lab_helper"):
            sys.modules.pop(name, None)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab_models.py").write_text(PLUG_INS)
    (tmp_path / "lab_helper.py").write_text(HELPER)
    pulmo("extract", cohort / "slides", "--encoder", "lab_models:Texture", "--out", "store")
    fit = {"labels": cohort / "labels.csv", "target": "pattern", "folds": 2, "epochs": 3, "resamples": 100}
    pulmo_ray.sweep("store", aggregator=sys.modules["lab_models"].Softest, **fit, out="run")
    forget()
    first = read_csv(tmp_path / "run/predictions.csv").iloc[0]
    command = ["predict", cohort / f"slides/{first['sample_id']}.svs", "--model", "run", "--fold", first["fold"]]
    assert "--aggregator lab_models:Softest" in pulmo(*command, "--out", "out", status=2).err
    assert "lab_models" not in sys.modules
    command += ["--aggregator", "lab_models:Softest", "--out", "out"]
    assert "--encoder lab_models:Texture" in pulmo(*command, status=2).err
    pulmo(*command, "--encoder", "lab_models:Texture")
    assert read_csv(tmp_path / "out/predictions.csv")["prob_solid"][0] == pytest.approx(first["prob_solid"], abs=5e-3)

    forget()
    (tmp_path / "lab_models.py").write_text(PLUG_INS.replace("pooled(images))", "pooled(images) + 1)"))
    assert "another recipe" in pulmo(*command, "--encoder", "lab_models:Texture", status=2).err
    forget()


def test_small_jobs_start_no_ray_and_give_the_same(root, cohort, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv(IN_PROCESS)
    script = """
import sys, pulmo_ray
cohort, tiny = sys.argv[1:]
pulmo_ray.check(f"{cohort}/slides", out="check")
pulmo_ray.extract(f"{cohort}/slides", encoder=tiny, out="store")
pulmo_ray.train("store", labels=f"{cohort}/labels.csv", target="pattern", folds=2, out="run")
pulmo_ray.predict("store", model="run", no_heatmaps=True, out="predicted")
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, cohort, tiny], cwd=tmp_path, check=True)
    for ours, theirs in zip(*(shards_of(folder / "store").values() for folder in (tmp_path, root)), strict=True):
        np.testing.assert_allclose(ours.embeddings, theirs.embeddings, atol=2e-3)
    ours, theirs = (read_csv(folder / "run/predictions.csv")["prob_solid"] for folder in (tmp_path, root))
    np.testing.assert_allclose(ours, theirs, atol=0.05)


class Hidden(torch.nn.Module):
    def __init__(self, width, outputs, size):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, size), torch.nn.Linear(size, outputs))

    def forward(self, tiles):
        return self.layers(tiles).mean(dim=0)


def test_plug_ins_that_differ_only_in_their_arguments_are_not_taken_for_one(root, cohort, tmp_path):
    options = {"labels": cohort / "labels.csv", "target": "pattern", "folds": 2, "epochs": 1, "out": tmp_path}
    both = [partial(Hidden, size=size) for size in (3, 5)]
    first, second = (pulmo_ray.train(root / "store", aggregator=own, **options).read("predictions") for own in both)
    assert (first["prob_solid"] != second["prob_solid"]).all()
    with pytest.raises(pulmo_ray.InputError, match="one name"):
        pulmo_ray.sweep(root / "store", aggregator=both, **options)
