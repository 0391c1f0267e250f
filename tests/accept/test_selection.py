import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

import pulmo_ray
from tests.support import read_csv, toy_cohort

pytestmark = pytest.mark.accept


def test_on_noise_the_reported_auc_is_a_half_and_the_best_rows_is_not(cluster, tmp_path):
    reported, best = [], []
    for seed in range(8):
        store, labels = toy_cohort(root := tmp_path / str(seed), patients=60, width=32, signal=0, seed=seed)
        space = ["learning_rate=0.0001,0.001,0.01,0.03,0.1", "batch=2,8"]
        options = {
            "aggregator": ["mean", "dsmil"],
            "space": space,
            "epochs": 2,
            "folds": 3,
            "seed": seed,
            "permutations": 100,
        }
        board = pulmo_ray.sweep(store, labels=labels, target="label", out=root / "out", **options).table
        assert len(board) == 20
        reported.append(read_csv(root / "out/metrics.csv")["value"][0])
        best.append(board["test"].max())
    print(f"reported {np.mean(reported):.3f} (SD {np.std(reported, ddof=1):.3f}), best row {np.mean(best):.3f}")
    assert abs(np.mean(reported) - 0.5) < 0.05 < np.mean(best) - 0.5


def test_a_killed_sweep_repeats_no_trial_and_gives_the_same_scores(tmp_path):
    store, labels = toy_cohort(tmp_path, patients=60, signal=1)
    command = [
        sys.executable,
        "-m",
        "pulmo_ray",
        "sweep",
        store,
        "--labels",
        labels,
        "--target",
        "label",
        "--epochs",
        "6",
    ]
    command += ["--aggregator", "abmil", "--aggregator", "dsmil", "--out"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    process = psutil.Popen([*command, tmp_path / "broken"])
    while len(list(tmp_path.glob("broken/trials/*.json"))) < 3:
        time.sleep(0.02)
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            member.kill()
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("broken/trials/*.json")}
    subprocess.run([*command, tmp_path / "broken"], check=True)
    assert len(finished) < 10 and all(path.stat().st_mtime_ns == stamp for path, stamp in finished.items())
    for name in ("predictions.csv", "selection.csv", "metrics.csv"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "broken" / name).read_bytes()
