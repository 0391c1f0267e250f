"""Share blocks of resampling out as Ray tasks, where there are enough to repay starting Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pulmo_ray.pipelines.runtime.nodes import find_workers, live_nodes
from pulmo_ray.pipelines.runtime.session import is_in_process, is_running, ray_session
from pulmo_ray.stats.resampling import Mapper

# Rows x classes x replicates: about ten seconds of one core. A Ray that is running repays a tenth of that.
FAN_OUT_FROM = 4e8


def _run(work: Callable[[int], Any], blocks: Sequence[int]) -> list[Any]:
    return [work(block) for block in blocks]


def ray_map(work: Callable[[int], Any], blocks: Sequence[int]) -> list[Any]:
    import ray

    shared, task = ray.put(work), ray.remote(_run)
    step = -(-len(blocks) // max(2 * sum(node.cpus for node in live_nodes().values()), 8))
    parts = ray.get([task.remote(shared, blocks[start : start + step]) for start in range(0, len(blocks), step)])
    return [result for part in parts for result in part]


@contextmanager
def open_mapper(cells: float, address: str | None) -> Iterator[Mapper]:
    if is_in_process() or cells < (FAN_OUT_FROM / 10 if is_running() else FAN_OUT_FROM):
        yield map
        return
    with ray_session(address):
        find_workers("cpu")
        yield ray_map
