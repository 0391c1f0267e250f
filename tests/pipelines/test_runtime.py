import os
import re
import time
from pathlib import Path

import pytest

import pulmo_ray
from pulmo_ray.base import storage
from pulmo_ray.base.executor import Booking
from pulmo_ray.base.log import log, run_log
from pulmo_ray.pipelines.runtime import compat, executors
from pulmo_ray.pipelines.runtime import stream as streaming
from pulmo_ray.pipelines.runtime.executors import OnTasks
from pulmo_ray.pipelines.runtime.failures import abandon
from pulmo_ray.pipelines.runtime.groups import run_group
from pulmo_ray.pipelines.runtime.nodes import find_workers, this_node
from pulmo_ray.pipelines.runtime.resources import readers_alone


def test_each_item_of_a_long_list_has_a_task_of_its_own(cluster, monkeypatch):
    def read(item):
        import ray

        yield item, ray.get_runtime_context().get_task_id()

    monkeypatch.setattr(streaming, "MADE_AT_ONCE", 5)
    items, tasks = zip(*streaming.stream(lambda: range(20), read, readers_alone(False)), strict=True)
    assert sorted(items) == list(range(20)) and len(set(tasks)) == 20


def test_only_a_task_that_still_runs_is_cancelled(cluster, monkeypatch):
    import ray

    sleeping = ray.remote(lambda: time.sleep(100)).remote()
    abandon([sleeping])
    with pytest.raises((ray.exceptions.TaskCancelledError, ray.exceptions.WorkerCrashedError)):
        ray.get(sleeping, timeout=30)
    monkeypatch.setattr(ray, "cancel", None)
    run_group(lambda threads: None, "Nothing", 1, find_workers("cpu"))


def test_rays_internals_are_used_in_one_file():
    internals = re.compile(r"ray\._private|ray\.core|iter_internal|_generator_backpressure")
    sources = Path(pulmo_ray.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if internals.search(path.read_text())] == ["compat.py"]


def test_ray_rereads_the_loopback_setting(monkeypatch):
    from ray._private import ray_constants

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setenv(compat.REACHABLE, "0")
    compat.reread_loopback_setting()
    assert not ray_constants.ENABLE_RAY_CLUSTER


def test_the_clusters_status_has_its_node(cluster):
    status = compat.cluster_status()
    assert [node.instance_id for node in status.cluster_resource_state.node_states] == [""]
    assert not status.autoscaling_state.infeasible_gang_resource_requests


def test_blocks_come_one_by_one(cluster):
    import ray.data

    assert [len(block) for block in compat.blocks_of(ray.data.range(6, override_num_blocks=3))] == [2, 2, 2]


def test_a_generator_waits_for_its_reader(cluster, tmp_path):
    import ray

    @ray.remote(num_cpus=0)
    class Counting:
        def count(self):
            for number in range(50):
                (tmp_path / str(number)).touch()
                yield number

    actor = Counting.remote()
    numbers = compat.with_backpressure(actor.count, 2).remote()
    assert ray.get(next(numbers)) == 0
    time.sleep(0.5)
    assert len(list(tmp_path.iterdir())) <= 4
    ray.kill(actor)


class Troubled:
    title, facts = "Fold 0", {}

    def run(self, threads):
        log.warning("a slower way is taken")
        raise ZeroDivisionError("deep inside")


def test_a_workers_warning_and_its_whole_traceback_reach_the_log(cluster, capsys):
    failures, executor = [], OnTasks(find_workers("cpu"), this_node())
    with run_log("test", verbose=False) as path:
        executor.run([Troubled()], Booking(1, 0, 1, True), lambda _, failure: failures.append(failure), lambda: None)
        deadline = time.monotonic() + 20
        while "WARNING a slower way is taken" not in Path(path).read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
    assert "Fold 0 failed" in str(failures[0]) and "ZeroDivisionError: deep inside" in str(failures[0])
    assert 'raise ZeroDivisionError("deep inside")' in Path(path).read_text()
    assert capsys.readouterr().err == "a slower way is taken\n"


def test_a_checkpoint_of_over_100_mb_reaches_the_driver(cluster, monkeypatch, tmp_path):
    executor = OnTasks(find_workers("cpu"), this_node())
    monkeypatch.setattr(executors, "this_node", lambda: "another node")
    executor.run_on_driver(storage.write, str(tmp_path / "state"), bytes(110_000_000))
    assert (tmp_path / "state").stat().st_size == 110_000_000


def test_a_reader_that_crashes_in_a_small_job_fails_only_its_own_item():
    def read(item):
        if item == "bad":
            os._exit(1)
        yield item

    assert list(streaming._stream_beside(["a", "bad", "b"], read, lambda: str.upper)) == ["A", "B"]
