"""A study with pretraining through the Jobs API, on autoscaled nodes, with everything in a bucket."""

import io
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from pulmo_ray.base import storage
from pulmo_ray.slides.generate import generate_cohort
from tests.autoscaling import autoscaling

pytestmark = pytest.mark.accept
STUDY = """
cohorts:
  development: {{slides: cohort/slides, labels: cohort/labels.csv}}
pretrain: {{slides: archive/slides, encoder: {tiny}, steps: 60, batch: 8, prototypes: 64, workers: 2}}
aggregators: [mean, abmil]
precision: fp32
tasks:
  pattern: {{target: pattern, folds: 4, epochs: 30, patience: 30}}
"""


def remove_busiest(cluster, marker):
    """Kill a node on which a process's title has `marker`, with all that runs on it."""
    for raylet in cluster.workers():
        with suppress(psutil.Error):
            family = raylet.children(recursive=True)
            if any(marker in " ".join(process.cmdline()) for process in family):
                for process in [raylet, *family]:
                    with suppress(psutil.Error):
                        process.kill()
                return True
    return False


def test_the_results_are_the_same_with_nodes_removed(bucket, tiny):
    generate_cohort(f"{bucket}/cohort", 24, 40)
    generate_cohort(f"{bucket}/made", 3, 40, seed=1)
    for number, file in enumerate(storage.list_files(f"{bucket}/made/slides")):
        storage.write(f"{bucket}/archive/slides/A{number}.svs", storage.read(file.url))
    storage.write(study := f"{bucket}/study.yaml", STUDY.format(tiny=tiny).encode())
    # Once a stage has written this, a node that is working on it is removed.
    stages = {"events.out": "RayTrainWorker", ".parquet": "MapWorker", "trials/": "ray::Resource"}
    with autoscaling({"cpu": ({"CPU": 1}, 2)}) as cluster:
        for out, left in [("whole", {}), ("broken", dict(stages))]:
            started, most = time.monotonic(), 0
            job = cluster.submit("pulmo", "run", study, "--out", f"{bucket}/{out}")
            while job.poll() is None:
                most, written = max(most, len(cluster.workers())), storage.list_files(f"{bucket}/{out}")
                for sign, marker in list(left.items()):
                    if any(sign in file.url for file in written) and remove_busiest(cluster, marker):
                        del left[sign]
                time.sleep(0.5)
            print(log := job.stdout.read(), f"{out}: {time.monotonic() - started:.0f} s, on up to {most} workers")
            assert job.returncode == 0 and most == 2 and not left and "Traceback" not in log
        failing = cluster.submit("pulmo", "run", f"{bucket}/absent.yaml")
        assert "no such file" in failing.communicate()[0] and failing.returncode
        deadline = time.monotonic() + 120
        while cluster.workers():
            assert time.monotonic() < deadline, "the workers leave"
            time.sleep(1)
    whole, broken = (
        pd.read_csv(io.BytesIO(storage.read(f"{bucket}/{out}/tasks/pattern/predictions.csv")))
        for out in ("whole", "broken")
    )
    pd.testing.assert_frame_equal(whole, broken, check_exact=True)
