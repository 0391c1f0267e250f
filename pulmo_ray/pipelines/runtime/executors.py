"""The ways to run a scheduler's jobs."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pulmo_ray.base.errors import TRIES, InputError, PulmoError, WorkerError
from pulmo_ray.base.executor import Booking, Ended, Executor, Job, Weights, Workers, run_here
from pulmo_ray.base.log import log
from pulmo_ray.base.storage import File
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.pipelines.runtime.failures import abandon, crashed, unwrapped
from pulmo_ray.pipelines.runtime.groups import run_group
from pulmo_ray.pipelines.runtime.nodes import attempts, find_workers, on_node, this_node
from pulmo_ray.pipelines.runtime.paths import require_visible
from pulmo_ray.pipelines.runtime.session import IN_PROCESS, enter_worker, is_in_process, ray_session
from pulmo_ray.pipelines.runtime.shared_weights import SharedWeights
from pulmo_ray.pipelines.runtime.tuning import make_trackers, run_on_tune


@dataclass
class InProcess:
    """Runs the jobs one after another, without Ray. The other executors replace only what they must."""

    workers: Workers

    def run_on_driver(self, call: Callable[..., Any], *arguments: Any) -> Any:
        return call(*arguments)

    def require_visible(self, files: Iterable[File]) -> None:
        require_visible(files)

    def share_weights(self, files: Sequence[Path], digest: str) -> Weights:
        return SharedWeights.of(files, digest)

    def run(self, jobs: Sequence[Job], booking: Booking, ended: Ended, waiting: Callable[[], None]) -> None:
        for number, job in enumerate(jobs):
            try:
                self.run_one(job, booking)
            except (InputError, WorkerError) as error:
                ended(number, error)
            else:
                ended(number, None)
            waiting()

    def run_one(self, job: Job, booking: Booking) -> None:
        job.run(booking.threads)


@dataclass
class _OnRay(InProcess):
    driver_node: str

    def run_on_driver(self, call: Callable[..., Any], *arguments: Any) -> Any:
        import ray

        if self.driver_node == this_node():
            return call(*arguments)
        # As arguments, large values go through the object store. Ray refuses a function that holds 100 MB.
        with unwrapped():
            return ray.get(ray.remote(**on_node(self.driver_node))(run_here).remote(call, *arguments))


def _run_as_task(job: Job, threads: int) -> None:
    enter_worker()
    job.run(threads)


@dataclass
class OnTasks(_OnRay):
    """Runs each job as a Ray task."""

    def _cpus(self, jobs: int, booking: Booking) -> float:
        """Choose the CPUs that each task books.

        Where light jobs outnumber the cores by little, all start together, so that no core is idle at the end.
        """
        cpus = self.workers.cpus
        if booking.is_light and cpus < jobs < 3 * cpus and not self.workers.elastic:
            return int(100 / math.ceil(jobs / cpus)) / 100
        return booking.threads

    def run(self, jobs: Sequence[Job], booking: Booking, ended: Ended, waiting: Callable[[], None]) -> None:
        import ray

        resources: dict[str, Any] = {"num_cpus": self._cpus(len(jobs), booking), "num_gpus": booking.gpus}
        task = ray.remote(max_retries=TRIES - 1, **resources)(_run_as_task)
        queue, running = deque(range(len(jobs))), dict[Any, int]()
        tries = [attempts() for _ in jobs]
        for own in tries:
            next(own)
        try:
            while queue or running:
                while queue and len(running) < booking.at_once:
                    number = queue.popleft()
                    running[task.remote(jobs[number], booking.threads)] = number
                for finished in ray.wait(list(running), timeout=1)[0]:
                    number = running.pop(finished)
                    try:
                        with unwrapped():
                            ray.get(finished)
                    except PulmoError as error:
                        ended(number, error)
                    except ray.exceptions.RayError as error:
                        if next(tries[number], False):
                            queue.appendleft(number)
                        else:
                            ended(number, crashed(jobs[number].title, error))
                    else:
                        ended(number, None)
                waiting()
        finally:
            abandon(list(running))


@dataclass
class OnTune(_OnRay):
    """Runs the jobs as trials of Ray Tune, on reused actors. `trackers` also log each, under the `experiment`."""

    trackers: Sequence[str]
    experiment: str

    def run(self, jobs: Sequence[Job], booking: Booking, ended: Ended, waiting: Callable[[], None]) -> None:
        run_on_tune(jobs, booking, ended, waiting, make_trackers(self.trackers, self.experiment))


def _run_in_group(job: Job, threads: int) -> None:
    job.run(threads)


@dataclass
class OnTrain(_OnRay):
    """Runs the jobs one after another, each shared by a group of `size` Ray Train workers."""

    size: int

    def run_one(self, job: Job, booking: Booking) -> None:
        run_group(partial(_run_in_group, job), job.title, self.size, self.workers)


@contextmanager
def open_executor(config: TaskOptions, is_small: bool, trackers: Sequence[str] | None = None) -> Iterator[Executor]:
    """Start or join Ray, and choose an executor. A sweep gives its `trackers`, if only an empty list, to get Tune."""
    with ray_session(config.address, is_small and config.workers == 1 and not trackers):
        workers = find_workers(config.device)
        if is_in_process():
            if config.workers > 1 or trackers:
                log.warning(f"With {IN_PROCESS}, there is one worker and no tracker.")
            yield InProcess(workers)
        elif config.workers > 1:
            yield OnTrain(workers, this_node(), config.workers)
        elif trackers is None:
            yield OnTasks(workers, this_node())
        else:
            yield OnTune(workers, this_node(), trackers, f"pulmo-{config.outcome}")
