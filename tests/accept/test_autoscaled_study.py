"""A study with pretraining through the Jobs API, on autoscaled nodes that share nothing but a bucket."""

import time
from contextlib import suppress

import psutil
import pytest

from pulmo_ray.base import storage
from pulmo_ray.slides.generate import generate_cohort
from tests import s3
from tests.autoscaling import autoscaling
from tests.support import make_slide

pytestmark = pytest.mark.accept
STUDY = """
cohorts:
  development: {{slides: cohort/slides, labels: cohort/labels.csv}}
  other: {{slides: other/slides, labels: other/labels.csv}}
pretrain: {{slides: archive/slides, encoder: {tiny}, steps: 150, batch: 8, prototypes: 64, workers: 2}}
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


def test_the_results_are_the_same_with_nodes_removed(bucket, tiny, cohort):
    generate_cohort(f"{bucket}/cohort", 24, 40)
    generate_cohort(f"{bucket}/other", 6, 20, seed=2)
    generate_cohort(f"{bucket}/made", 3, 40, seed=1)
    for number, file in enumerate(storage.list_files(f"{bucket}/made/slides")):
        storage.write(f"{bucket}/archive/slides/A{number}.svs", storage.read(file.url))
    # Once a stage has written this, a node that is working on it is removed.
    stages = {"checkpoint.safetensors": "RayTrainWorker", ".parquet": "MapWorker", "trials/": "ray::Resource"}
    with autoscaling({"cpu": ({"CPU": 1}, 2)}, head_files=[tiny, cohort]) as cluster:
        storage.write(study := f"{bucket}/study.yaml", STUDY.format(tiny=f"{cluster.disk}/tiny").encode())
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
            assert "(raylet)" not in log and ("A node was lost" in log) == (out == "broken")
            for secret in (cluster.env["RAY_AUTH_TOKEN"], s3.SECRET):
                assert secret not in log
                assert not any(secret.encode() in storage.read(f.url) for f in storage.list_files(f"{bucket}/{out}"))
        failing = cluster.submit("pulmo", "check", f"{cluster.disk}/{cohort.name}/slides", "--out", f"{bucket}/check")
        print(log := failing.communicate()[0])
        assert "Not every node of the cluster can see" in log and "exit code 2" in log and failing.returncode
        deadline = time.monotonic() + 120
        while cluster.workers():
            assert time.monotonic() < deadline, "the workers leave"
            time.sleep(1)
    for name in ("predictions.csv", "external/other/predictions.csv"):
        whole, broken = (storage.read(f"{bucket}/{out}/tasks/pattern/{name}") for out in ("whole", "broken"))
        assert whole == broken and whole.count(b"\n") > 6


def test_a_node_that_is_lost_with_the_last_slide_does_not_count_against_it(tiny, tmp_path):
    slide = make_slide(tmp_path / "a.svs", tiles=200)
    with autoscaling({"cpu": ({"CPU": 1}, 1)}) as cluster:
        job = cluster.submit("pulmo", "extract", slide, "--encoder", tiny, "--out", tmp_path / "store")
        while not remove_busiest(cluster, "ray::MapBatches(_read)"):
            assert job.poll() is None
            time.sleep(0.05)
        assert "slides: 1 done" in job.communicate()[0]
