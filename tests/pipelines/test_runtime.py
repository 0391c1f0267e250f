import time

import pytest

from pulmo_ray.pipelines.runtime import stream as streaming
from pulmo_ray.pipelines.runtime.failures import abandon
from pulmo_ray.pipelines.runtime.groups import run_group
from pulmo_ray.pipelines.runtime.nodes import find_workers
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
