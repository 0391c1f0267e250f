import json
import os
import signal
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pulmo_ray
from pulmo_ray.base import storage
from pulmo_ray.config.pretrain import PretrainConfig
from pulmo_ray.dino import loop
from pulmo_ray.encoders.network import load_network
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.pipelines.pretrain import workers
from pulmo_ray.study.pretraining import chosen_slides
from tests.support import read_csv, section

SMALL = {"steps": 6, "batch": 5, "prototypes": 32, "precision": "fp32", "learning_rate": 0.002}
PIXELS = torch.from_numpy(section()[None, 500:724, 500:724].copy())


@pytest.fixture(scope="module")
def adapted(cohort, tiny, tmp_path_factory):
    """Pretrained on all but the first eight patients."""
    root = tmp_path_factory.mktemp("adapted")
    read_csv(cohort / "labels.csv").head(8).to_csv(root / "held.csv", index=False)
    pulmo_ray.pretrain(cohort / "slides", encoder=tiny, exclude=root / "held.csv", out=root / "lung", **SMALL)
    return root / "lung"


def features(encoder):
    return load_network(resolve_encoders([str(encoder)])[0])(PIXELS)


def test_the_folder_is_a_peft_adapter_and_is_merged_at_load(adapted, tiny):
    network = load_network(resolve_encoders([str(tiny)])[0])
    PeftModel.from_pretrained(network.backbone, adapted)
    torch.testing.assert_close(features(adapted), network.eval()(PIXELS), atol=1e-5, rtol=0)
    assert (features(adapted) - features(tiny)).abs().max() > 1e-4
    assert not any("lora" in name for name in load_network(resolve_encoders([str(adapted)])[0]).state_dict())


def test_it_records_its_slides_and_its_course(adapted):
    assert json.loads((adapted / "pretraining.json").read_text())["seen"]["slides"] == [
        f"g{n:03d}-1" for n in range(8, 16)
    ]
    events, history = EventAccumulator(str(adapted / "tensorboard")).Reload(), read_csv(adapted / "history.csv")
    assert {"loss", "teacher_entropy", "effective_rank", "tiles_per_s"} <= set(events.Tags()["scalars"])
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(list(history["loss"]))


def test_two_workers_with_one_killed_then_one_end_as_an_unbroken_run(
    cluster, adapted, cohort, tiny, bucket, monkeypatch, tmp_path
):
    class Fatal(workers.PretrainingJob):
        """The second worker dies in step 3. Once the group is back, it is stopped after step 4."""

        def __call__(self, threads):
            def trouble(history):
                if len(history) == 3 and torch.distributed.get_rank() == 1 and not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                return "stopped by the test" if len(history) == 5 else None

            module = sys.modules.get("pulmo_ray.dino.loop") or loop
            module.SaveThrottle.when_due, module.trouble = lambda pace, save: save(), trouble
            super().__call__(threads)

    options = {"encoder": tiny, "exclude": adapted.parent / "held.csv", "out": bucket, **SMALL}
    with monkeypatch.context() as patch, pytest.raises(pulmo_ray.InputError, match="step 5: stopped by the test"):
        patch.setattr(workers, "PretrainingJob", Fatal)
        pulmo_ray.pretrain(cohort / "slides", workers=2, **options)
    assert (tmp_path / "killed").exists()
    with pytest.raises(pulmo_ray.InputError, match="another run, which differs in --steps"):
        pulmo_ray.pretrain(cohort / "slides", **options | {"steps": 7})
    shards = storage.list_files(f"{bucket}/tiles")
    pulmo_ray.pretrain(cohort / "slides", **options)
    assert storage.list_files(f"{bucket}/tiles") == shards
    ours, theirs = (load_file(resolve_encoders([str(at)])[0].files[1]) for at in (bucket, adapted))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_patients_that_it_saw_are_not_tested(adapted, cohort, pulmo, tmp_path):
    pulmo("extract", cohort / "slides", "--encoder", adapted, "--out", store := tmp_path / "store")
    train = "train", store, "--target", "pattern", "--folds", 2, "--epochs", 1, "--out", tmp_path / "run", "--labels"
    assert "pretrained on slides of 8 patients" in pulmo(*train, cohort / "labels.csv", status=2).err
    assert "Transductive" in pulmo(*train, cohort / "labels.csv", "--transductive").out
    assert "Transductive" not in pulmo(*train, adapted.parent / "held.csv").out
    predict = "predict", store, "--model", tmp_path / "run/model", "--out", tmp_path / "new", "--labels"
    read_csv(cohort / "labels.csv").tail(8).to_csv(tmp_path / "rest.csv", index=False)
    assert "--transductive" in pulmo(*predict, tmp_path / "rest.csv", status=2).err
    # A slide without a label still exposes its patient.
    (tmp_path / "linked.csv").write_text((adapted.parent / "held.csv").read_text() + "G009-1,G000,,A,60\n")
    assert "1 patient who would be tested: G000" in pulmo(*train, tmp_path / "linked.csv", status=2).err
    next((store / "encoders").iterdir()).unlink()
    assert "is missing or damaged" in pulmo(*train, cohort / "labels.csv", status=2).err


def test_patches_and_zero_steps_give_the_base_encoder(tiny, pulmo, tmp_path):
    for number in range(6):
        (folder := tmp_path / "patches" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(section()[100 * number :, 400:][:200, :260]).save(folder / f"{number // 2}.png")
    (folder / "bad.jpg").write_bytes(b"not a picture")
    flags = "--encoder", tiny, "--steps", 0, "--batch", 4, "--prototypes", 8, "--out", tmp_path / "out"
    done = pulmo("pretrain", tmp_path / "patches", *flags, status=1)
    assert "6 tiles" in done.out and "bad" in done.err
    assert torch.equal(features(tmp_path / "out"), features(tiny))


def test_bad_input_is_refused_before_ray_starts(cohort, tiny, pulmo, tmp_path, monkeypatch):
    monkeypatch.setattr("pulmo_ray.pipelines.pretrain.driver.ray_session", None)
    start = "pretrain", cohort / "slides", "--steps", 1, "--out", tmp_path / "out", "--encoder"
    assert "convolutional" in pulmo(*start, "resnet50", "--weights", tiny / "model.safetensors", status=2).err
    assert "32 tiles, too few for one batch of 384" in pulmo(*start, tiny, "--tiles-per-slide", 2, status=2).err
    (tmp_path / "others.csv").write_text("patient_id\nG77\n")
    assert "matches no slide" in pulmo(*start, tiny, "--exclude", tmp_path / "others.csv", status=2).err


@pytest.mark.parametrize(
    "table",
    [
        "patient_id\ng003\nG004",
        "Slide ID\nG003-1.svs\nG004-1",
        "patient,slide\nP1,G003-1;G004-1",
        "patient_id\nP9",
        "slide_id\nG003-1",
    ],
)
def test_exclusion_keeps_whole_patients_out(cohort, tmp_path, table):
    (tmp_path / "exclude.csv").write_text(table)
    pd.DataFrame({"slide_id": ["G003-1", "G004-1"], "patient_id": "P9"}).to_csv(tmp_path / "links.csv")
    options = {"slides": cohort / "slides", "encoder": "uni", "steps": 1, "out": tmp_path / "out"}
    config = PretrainConfig.parse(
        options | {"exclude": tmp_path / "exclude.csv", "slide_table": tmp_path / "links.csv"}
    )
    kept = [int(source.slide_id[1:4]) for source in chosen_slides(config)[0]]
    assert kept == list(np.delete(np.arange(16), [3, 4]))
