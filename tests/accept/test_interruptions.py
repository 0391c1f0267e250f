"""Whole commands, each on a Ray of its own, cut off midway."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pulmo_ray.base import storage
from pulmo_ray.features.store import Store
from tests.support import assert_same_shards, make_slide, toy_cohort

pytestmark = pytest.mark.accept


def command(*arguments):
    return [sys.executable, "-m", "pulmo_ray", *map(str, arguments)]


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("clean")
    for number in range(60):
        make_slide(root / "slides" / f"{number}.svs", number % 4, tiles=60)
    subprocess.run(command("extract", root / "slides", "--encoder", tiny, "--out", root / "store"), check=True)
    return root


def published(store):
    return {name: file for files in Store(str(store)).shards().values() for name, file in files.items()}


def kill_when(arguments, is_time):
    process = psutil.Popen(arguments)
    while not is_time():
        assert process.poll() is None
        time.sleep(0.02)
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    process.wait()


def assert_resumes(arguments, store, clean):
    before = published(store)
    assert 0 < len(before) < 60
    subprocess.run(arguments, check=True)
    assert before.items() < published(store).items()
    assert_same_shards(store, clean / "store")


def test_extraction_after_sigkill(clean, tiny, tmp_path):
    arguments = command("extract", clean / "slides", "--encoder", tiny, "--out", tmp_path)
    kill_when(arguments, lambda: len(published(tmp_path)) >= 10)
    assert_resumes(arguments, tmp_path, clean)


def test_extraction_after_an_outage(clean, tiny, bucket, server, monkeypatch):
    for path in (clean / "slides").iterdir():
        storage.write(f"{bucket}/slides/{path.name}", path.read_bytes())
    arguments = command("extract", f"{bucket}/slides", "--encoder", tiny, "--out", f"{bucket}/store")
    with monkeypatch.context() as patch:
        patch.setattr(server, "is_down", lambda: sum(path.endswith(".svs") for path in list(server.gets)) >= 50)
        done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 1 and "run again to resume" in done.stderr and "Traceback" not in done.stderr
    assert_resumes(arguments, f"{bucket}/store", clean)


def test_extraction_rides_out_a_minute_of_errors(clean, tiny, bucket, server, monkeypatch):
    for path in (clean / "slides").iterdir():
        storage.write(f"{bucket}/slides/{path.name}", path.read_bytes())
    refusals = []

    def is_down():
        has_begun = sum(path.endswith(".svs") for path in list(server.gets)) >= 50
        if has_begun and (not refusals or time.monotonic() - refusals[0] < 60):
            refusals.append(time.monotonic())
            return True
        return False

    monkeypatch.setattr(server, "is_down", is_down)
    subprocess.run(command("extract", f"{bucket}/slides", "--encoder", tiny, "--out", f"{bucket}/store"), check=True)
    assert refusals[-1] - refusals[0] > 50
    assert_same_shards(f"{bucket}/store", clean / "store")


def test_training_after_sigkill(tmp_path):
    store, labels = toy_cohort(tmp_path, patients=60, width=256)
    arguments = command(
        "train",
        store,
        "--labels",
        labels,
        "--target",
        "label",
        "--folds",
        2,
        "--epochs",
        150,
        "--patience",
        150,
        "--out",
    )
    subprocess.run([*arguments, tmp_path / "whole"], check=True)
    kill_when([*arguments, tmp_path / "cut"], lambda: any(Path(tmp_path, "cut/progress").glob("fold*")))
    assert not (tmp_path / "cut/predictions.csv").exists()
    subprocess.run([*arguments, tmp_path / "cut"], check=True)
    assert (tmp_path / "cut/predictions.csv").read_bytes() == (tmp_path / "whole/predictions.csv").read_bytes()
