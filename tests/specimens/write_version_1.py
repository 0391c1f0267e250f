"""Write version_1.tar.xz: one small folder from each command, on generated data.

It runs only against commit f50a1f6, which wrote version 1 of every format:

    git archive f50a1f6 | tar -x -C RELEASED
    PYTHONPATH=RELEASED python -P tests/specimens/write_version_1.py
"""

import json
import os
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import timm
import torch
from safetensors.torch import load, load_file, save, save_file

import pulmo_ray
from pulmo_ray.mil.card import read_folder, write_folder
from pulmo_ray.pipelines.runtime.session import ray_session
from pulmo_ray.slides.generate import generate_cohort
from tests.support import reader_study

ARCHIVE = Path(__file__).absolute().with_name("version_1.tar.xz")
ROOT = Path("/tmp/specimens")
LARGE = 4000
STUDY = """\
out: study
cohorts:
  development: {slides: a/slides, labels: a/labels.csv}
  hospital_b: {slides: b/slides, labels: b/labels.csv}
encoders: [tiny]
aggregators: [mean]
folds: 2
epochs: 2
resamples: 100
tasks:
  pattern: {target: pattern}
"""


def without_large_tensors(tensors):
    return {name: torch.zeros_like(value) if value.numel() > LARGE else value for name, value in tensors.items()}


def write_encoder():
    """A one-block ViT whose patch embedding sees only mean colours, and so compresses."""
    torch.manual_seed(0)
    arguments = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 32}
    state = timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="avg", **arguments).state_dict()
    state["patch_embed.proj.weight"][:] = torch.randn(16, 3, 1, 1) / 1024
    data = {"input_size": [3, 224, 224], "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "global_pool": "avg", "model_args": arguments}
    os.mkdir("tiny")
    Path("tiny/config.json").write_text(json.dumps(config | {"pretrained_cfg": data}))
    save_file(state, "tiny/model.safetensors")


def write_bags():
    """Sixty patients' features as TRIDENT writes them. The last twelve are kept for prediction."""
    rng, rows = np.random.default_rng(0), []
    os.makedirs("h5/features_toy")
    for patient in range(60):
        grade = patient % 3
        with h5py.File(f"h5/features_toy/S{patient:03d}.h5", "w") as file:
            file["features"] = (rng.normal(size=(4, 8)) + np.eye(8)[grade] * 3).round(1)
            file["coords"] = np.array([[0, 0], [256, 0], [0, 256], [256, 256]])
            file["coords"].attrs["patch_size_level0"] = 256
        months = round(rng.exponential(40 / (1 + 2 * grade)) + 0.1, 1)
        outcomes = ("mut" if grade == 2 else "WT", "ABC"[grade], min(months, 50), int(months < 50))
        rows.append((f"S{patient:03d}", f"P{patient:03d}", *outcomes, "old" if patient < 48 else "new"))
    columns = ["slide_id", "patient_id", "gene", "grade", "months", "died", "batch"]
    pd.DataFrame(rows, columns=columns).to_csv("labels.csv", index=False)


def write_runs():
    pulmo_ray.import_features("h5", encoder="toy", out="imported")
    shutil.rmtree("h5")
    task = {"labels": "labels.csv", "where": "batch=old", "folds": 3, "epochs": 8, "precision": "fp32"}
    task |= {"aggregator": "mean", "learning_rate": 0.02}
    pulmo_ray.train("imported", target="gene", positive="mut", ppv=0.5, out="binary", **task)
    pulmo_ray.train("imported", target="grade", out="grades", **task)
    pulmo_ray.train("imported", time="months", event="died", out="survival", **task)
    pulmo_ray.sweep("imported", target="gene", space="patience=1,5", prune=1, resamples=100, out="sweep", **task)
    for name in ("binary", "grades", "survival"):
        new = {"labels": "labels.csv", "where": "batch=new", "no_heatmaps": True}
        pulmo_ray.predict("imported", model=name, out=f"{name}-predicted", **new)
    pulmo_ray.evaluate("binary/predictions.csv", resamples=100, ppv=0.5, out="evaluation")
    pulmo_ray.compare(["binary/predictions.csv", "sweep/predictions.csv"], resamples=100, out="comparison")


def write_half_done_fit():
    """The progress of a fit that was stopped after its first epoch."""
    from pulmo_ray.pipelines.train.folds import jobs_of
    from pulmo_ray.pipelines.train.plan import plan_run
    from pulmo_ray.pipelines.train.workers import fit_fold

    from pulmo_ray.config.train import TrainConfig

    task = {"target": "gene", "where": "batch=old", "folds": 3, "epochs": 8, "precision": "fp32"}
    task |= {"aggregator": "mean", "learning_rate": 0.02}
    config = TrainConfig(store="imported", labels="labels.csv", out="half-done", **task)
    fit_fold(jobs_of(plan_run(config), config.out)[0], threads=1, until=1)


def write_from_slides():
    generate_cohort("a", patients=10, tiles=2, mpp=1.0)
    generate_cohort("b", patients=2, tiles=2, mpp=1.0, seed=1, prefix="H")
    Path("study.yaml").write_text(STUDY)
    pulmo_ray.run("study.yaml")
    pulmo_ray.export_features("study/stores/hospital_b", out="exported")

    task = {"labels": "a/labels.csv", "target": "pattern", "holdout": 0.2, "epochs": 1}
    pulmo_ray.train("study/stores/development", out="scratch", **task)
    card, files = read_folder("scratch/model")
    files = [save(without_large_tensors(load(data))) for data in files]
    write_folder("attention", files, **card.model_dump(exclude={"weights"}))
    shutil.rmtree("scratch")
    pulmo_ray.predict("b/slides/H000-1.svs", model="attention", out="attention-predicted")

    pulmo_ray.pretrain("b/slides", encoder="tiny", steps=2, batch=2, prototypes=16, out="adapter")
    save_file(without_large_tensors(load_file("adapter/checkpoint.safetensors")), "adapter/checkpoint.safetensors")
    pulmo_ray.extract("b/slides", encoder="adapter", precision="fp32", out="adapted-store")


def write_reader_study():
    reads = reader_study(np.random.default_rng(0), readers=3, cases=12)
    reads[["reader", "case", "condition", "diagnosis", "truth"]].to_csv("reads.csv", index=False)
    reads[["reader"]].drop_duplicates().to_csv("readers.csv", index=False)
    pulmo_ray.readers_assign("readers.csv", cases="reads.csv", out="schedule")
    pulmo_ray.readers_analyse("reads.csv", resamples=100, permutations=100, out="analysis")


def anonymous(member):
    if "tensorboard" in member.name:
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    ROOT.mkdir()
    os.chdir(ROOT)
    write_encoder()
    write_bags()
    with ray_session(num_cpus=4):
        write_runs()
        write_from_slides()
    write_half_done_fit()
    write_reader_study()
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for name in sorted(os.listdir()):
            archive.add(name, filter=anonymous)
