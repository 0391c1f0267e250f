"""Run one function on a group of Ray Train workers. It keeps its own checkpoints, and goes on from them."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from pulmo_ray.base.errors import TRIES, InputError, PulmoError
from pulmo_ray.base.executor import Workers
from pulmo_ray.base.log import log
from pulmo_ray.pipelines.runtime.failures import abandon, crashed, unwrapped
from pulmo_ray.pipelines.runtime.nodes import attempts, on_node
from pulmo_ray.pipelines.runtime.session import enter_worker, is_in_process


def run_group(work: Callable[[int], None], what: str, count: int, workers: Workers) -> None:
    """Run `work` on `count` workers together.

    `work` is given its number of threads. It is tried again after a crash, but not after an InputError.
    """
    if is_in_process():
        work(workers.cpus)
        return
    use_gpu = workers.device == "cuda"
    if use_gpu and not workers.elastic and count > workers.gpus:
        raise InputError(f"--workers {count}: each needs a GPU, and there are {workers.gpus}.")
    threads = workers.smallest if workers.elastic else max(min(workers.cpus // count, workers.smallest), 1)
    share = min(int(100 * workers.cpus / count) / 100, 1)
    booked = {"CPU": 1, "GPU": 1} if use_gpu else {"CPU": threads if workers.elastic else share}
    if count == 1:
        _alone(work, what, threads, booked)
    else:
        _together(work, what, threads, booked, count, workers.elastic)


def _alone(work: Callable[[int], None], what: str, threads: int, booked: dict[str, Any]) -> None:
    """One worker needs no group, and a task starts ten seconds sooner."""
    import ray

    def task(work: Callable[[int], None]) -> None:
        enter_worker()
        work(threads)

    remote = ray.remote(num_cpus=booked["CPU"], num_gpus=booked.get("GPU", 0), max_retries=TRIES - 1)(task)
    for _ in attempts():
        running = remote.remote(work)
        try:
            with unwrapped():
                ray.get(running)
            return
        except ray.exceptions.RayError as error:
            failure = crashed(what, error)
        finally:
            abandon([running])
    raise failure


def _together(
    work: Callable[[int], None], what: str, threads: int, booked: dict[str, Any], count: int, elastic: bool
) -> None:
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer
    from ray.util.queue import Queue

    refusals, shared = Queue(actor_options=on_node()), ray.put(work)

    def loop() -> None:
        enter_worker()
        try:
            if refusals.empty():
                ray.get(shared)(threads)
        except InputError as error:
            # Only a failure ends the other workers, who wait for this one. The next try then ends at once.
            refusals.put(error)
            raise

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    scaling = ScalingConfig(num_workers=count, use_gpu="GPU" in booked, resources_per_worker=booked)
    # A group that cannot be placed is tried for a minute at a time.
    limits: dict[str, Any] = {"max_failures": TRIES - 1, "controller_failure_limit": 30 if elastic else 1}
    try:
        for _ in attempts():
            failure: TrainingFailedError | None = None
            with tempfile.TemporaryDirectory() as scratch:
                config = RunConfig(storage_path=scratch, failure_config=FailureConfig(**limits))
                try:
                    TorchTrainer(loop, scaling_config=scaling, run_config=config).fit()
                except TrainingFailedError as error:
                    failure = error
            if not refusals.empty():
                raise refusals.get()
            if failure is None:
                return
    finally:
        refusals.shutdown(force=True)
    assert failure
    causes = list(getattr(failure, "worker_failures", {}).values())
    if not causes and "timed out" in str(failure):
        raise InputError(f"--workers {count}: the cluster does not have, and does not add, room for that many.")
    log.debug("\n".join(map(str, causes)))
    raise next((cause for cause in causes if isinstance(cause, PulmoError)), crashed(what, failure)) from None


@contextmanager
def queue_to_driver() -> Iterator[Any]:
    """Open a queue by which workers can send news."""
    if is_in_process():
        yield SimpleQueue()
        return
    from ray.util.queue import Queue

    queue = Queue(actor_options=on_node())
    try:
        yield queue
    finally:
        queue.shutdown(force=True)
