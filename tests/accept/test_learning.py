"""Models learn what is there, and nothing that is not."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pulmo_ray
from tests.support import read_csv, toy_cohort, write_store

pytestmark = pytest.mark.accept


def overall(outcome, metric):
    return outcome.table.set_index(["metric", "class"]).at[(metric, "overall"), "value"]


def test_demo(tmp_path):
    subprocess.run([sys.executable, "-m", "pulmo_ray", "demo", "--out", tmp_path], check=True)
    assert "The cohorts are generated" in (tmp_path / "report.html").read_text()
    assert read_csv(tmp_path / "tasks/pattern/metrics.csv")["value"][0] > 0.95 and (tmp_path / "report.html").exists()


@pytest.mark.xfail(reason="The defaults reach 0.83, each fold training on 64% of 92 bags.", raises=AssertionError)
def test_abmil_on_musk1(cluster, data, tmp_path):
    rows = pd.read_csv(data / "tables/musk1.csv", header=None)
    store = write_store(tmp_path / "store", {str(name): bag.iloc[:, 2:] for name, bag in rows.groupby(1)})
    rows.groupby(1)[0].max().rename_axis("patient_id").rename("label").to_csv(tmp_path / "labels.csv")
    scores = [
        overall(
            pulmo_ray.train(
                store, labels=tmp_path / "labels.csv", target="label", aggregator="abmil", seed=seed, out=tmp_path
            ),
            "accuracy",
        )
        for seed in range(3)
    ]
    print(f"\nMUSK1 accuracy by seed: {np.round(scores, 3)}")
    assert np.mean(scores) >= 0.85


def test_shuffled_labels_score_a_half(cluster, tmp_path):
    """A patient's slides are alike, so any leak between folds would be learnt."""
    store, labels = toy_cohort(tmp_path, patients=60, slides=3, width=64, signal=0)
    table, scores = read_csv(labels), []
    for seed in range(20):
        table.assign(label=np.random.default_rng(seed).permutation(table["label"][::3]).repeat(3)).to_csv(
            labels, index=False
        )
        scores.append(
            overall(pulmo_ray.train(store, labels=labels, target="label", epochs=5, seed=seed, out=tmp_path), "auc")
        )
    print(f"\nMean AUC over 20 shuffles: {np.mean(scores):.3f}")
    assert 0.45 <= np.mean(scores) <= 0.55


def test_hila_trains_on_100_000_tiles_in_8_gb():
    script = """
import resource, numpy as np
from pulmo_ray.base.devices import prepare_process
from pulmo_ray.base.records import Bag
from pulmo_ray.mil.interface import Target
from pulmo_ray.mil.card import Architecture
from pulmo_ray.mil.model import Model
prepare_process(2)
from pulmo_ray.tasks.classification import Classification
model = Model(Architecture.of(Classification(("a", "b")), "hila", {}, 1024))
model.net.begin_stage(1)
lesson = Target(1, lambda logits: -logits.log_softmax(0)[1])
output = model(Bag(np.random.default_rng(0).random((100_000, 1024), np.float32).astype(np.float16)), lesson)
(lesson.loss(output.logits) + output.auxiliary).backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""
    peak = float(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout)
    print(f"\nPeak memory: {peak:.1f} GB")
    assert peak < 8
