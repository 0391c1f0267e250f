import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
import torch
from safetensors.torch import save
from sklearn.metrics import roc_auc_score

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import Bag
from pulmo_ray.config.train import FitOptions
from pulmo_ray.mil import fit as fitting
from pulmo_ray.mil.card import Architecture
from pulmo_ray.mil.checkpoint import FoldCheckpoint
from pulmo_ray.mil.fit import Fit, FoldSetup
from pulmo_ray.mil.registry import AGGREGATORS
from pulmo_ray.mil.solve import solve
from pulmo_ray.stats.predictions import Graded, Measured
from pulmo_ray.tasks.registry import TASKS, task_of
from tests.support import classified, survival

TRAIN, VAL, TEST = np.arange(16), np.arange(16, 24), np.arange(24, 48)
LABEL = np.arange(48) % 2
TILES = np.random.default_rng(0).normal(size=(48, 6, 64)).astype(np.float16)
TILES[:, :4] += 3 * LABEL[:, None, None]
CLASSES = classified(LABEL, np.zeros(48))
FOLLOW_UP = survival(np.where(LABEL, 1, 30) + np.arange(48) % 7, np.arange(48) % 5 > 0, np.zeros(48))


def make(name, truth=CLASSES, tiles=TILES, train=TRAIN, settings=None, **options):
    design = Architecture.of(task_of(truth), name, settings or {}, 64)
    return Fit(
        FoldSetup(0, design, FitOptions(precision="fp32", **options), truth, train, VAL), lambda n: Bag(tiles[n])
    )


TRUTHS = {
    "classification": CLASSES,
    "ordinal": Graded(*astuple(classified(LABEL * (1 + np.arange(48) // 2 % 2), np.zeros((48, 3))))),
    "survival": FOLLOW_UP,
    "regression": Measured(*astuple(CLASSES)[:3], 500.0 + 40 * LABEL + np.arange(48) % 7, np.zeros(48)),
}


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.parametrize("name", [name for name, spec in AGGREGATORS.items() if not spec.encoder])
def test_every_aggregator_learns_each_task(name, kind):
    truth, spec, task = TRUTHS[kind], AGGREGATORS[name], task_of(TRUTHS[kind])
    if spec.needs_foci and not task.clear_groups(truth):
        return pytest.skip("it needs classes")
    is_large = name in ("transmil", "mambamil", "hila")
    fit = make(name, truth, epochs=1 if is_large else 15, learning_rate=0.02 if name == "dsmil" else 2e-4)
    if spec.is_solver:
        fit.model = solve(fit.setup, fit.bag)[0]
    else:
        fit.run()
    outputs = fit.model.read_out(fit.logits(TEST))
    assert task.is_read_out(outputs)
    assert roc_auc_score(LABEL[TEST], outputs if outputs.ndim == 1 else -outputs[:, 0]) > 0.9
    if task.is_scaled:
        assert np.abs(outputs - truth.label[TEST]).mean() < 20


def test_class_weights_act_on_single_bags_and_leave_probabilities_honest():
    label = (np.arange(48) % 4 == 0) * 1
    fit = make("hila", classified(label, np.zeros(48)), settings={"separation": 0})
    losses = [*fit.objective.loss(torch.zeros(2, 2), np.arange(2)).tolist()]
    assert losses == pytest.approx(np.log(2) * np.array([16 / (2 * 4), 16 / (2 * 12)]))
    # With nothing to go on, the weighted loss is least at equal logits, which must read as the prevalence.
    assert fit.model.read_out(torch.zeros(1, 2))[0] == pytest.approx([0.75, 0.25])


def test_the_best_epoch_is_kept_and_patience_ends_the_fit():
    fit = make(
        "abmil",
        tiles=np.random.default_rng(1).normal(size=TILES.shape).astype(np.float16),
        patience=3,
        learning_rate=0.01,
    )
    losses = [epoch.val_loss for epoch in fit.run()]
    assert len(losses) == np.argmin(losses) + 4 < 25
    assert fit._validate()[0] == min(losses)


def test_a_fit_resumed_from_any_epoch_ends_the_same(monkeypatch):
    monkeypatch.setattr(fitting.SaveThrottle, "when_due", lambda pace, save: save())
    options = {"epochs": 2, "train": TRAIN[:4], "settings": {"momentum": 0.9}}
    whole, saved = make("hila", **options), []
    history = whole.run(save=lambda progress: saved.append(progress.to_bytes("key")))
    assert [epoch.stage for epoch in history] == [0, 0, 1, 1] and len(saved) == 4
    with pytest.raises(InputError, match="a has format 99"):
        FoldCheckpoint.from_bytes(save({"facts": torch.tensor(list(b'{"format": 99}'), dtype=torch.uint8)}), "key", "a")
    assert (
        FoldCheckpoint.from_bytes(saved[0], "other", "a")
        is None
        is FoldCheckpoint.from_bytes(saved[0][:-9], "key", "a")
    )
    for data in saved:
        resumed = make("hila", **options)
        assert resumed.run(FoldCheckpoint.from_bytes(data, "key", "a")) == history
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


def test_hilas_teacher_starts_as_the_first_stage_and_follows_slowly():
    net = make("hila", settings={"momentum": 0.75}).model.net
    net.begin_stage(1)
    first = net.patch_to_emb[0].weight.detach().clone()
    with torch.no_grad():
        net.patch_to_emb[0].weight += 1
    net.after_update()
    torch.testing.assert_close(net.teacher[0][0].weight, first + 0.25)


def test_models_import_on_a_host_without_ray_or_the_readers():
    script = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "cucim", "openslide", "obstore"]))
for name in ("pulmo_ray.encoders", "pulmo_ray.dino", "pulmo_ray.mil"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        print(importlib.import_module(module.name).__name__)
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "pulmo_ray.mil.aggregators.hila" in printed


def test_bags_that_stay_on_the_device_are_opened_once_and_change_nothing():
    plain, keeping, opened = make("abmil", epochs=3), make("abmil", epochs=3), []
    keeping._room, keeping.bag = 10 * TILES[0].nbytes, lambda n: opened.append(n) or Bag(TILES[n])
    assert keeping.run() == plain.run() and len(opened) == 10 + 3 * 14
