"""One fold's fit, as a Ray task or on a group of Ray Train workers."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from pulmo_ray.base import storage
from pulmo_ray.base.devices import prepare_process
from pulmo_ray.base.errors import TRIES
from pulmo_ray.base.states import unpack_state
from pulmo_ray.features.bags import Bags
from pulmo_ray.mil.fit import Fit, FoldTask
from pulmo_ray.mil.progress import Progress
from pulmo_ray.pipelines.runtime.failures import abandon, crashed, unwrapped
from pulmo_ray.pipelines.runtime.groups import run_group
from pulmo_ray.pipelines.runtime.nodes import Workers, attempts, on_node, this_node
from pulmo_ray.pipelines.runtime.session import enter_worker
from pulmo_ray.pipelines.runtime.shipping import Shipment

# A thread more pays only on bags of about this many bytes for each.
_BYTES_PER_THREAD = 2**20
# A step needs up to about 50 times its bag, so four fits with bags up to this size share a GPU of 16 GB.
_SMALL_BAG_BYTES = 64e6
_WORKER_START_S = 4


@dataclass(frozen=True)
class FoldJob:
    """Progress is kept at `url`, which the `home` node can reach, under a `key` of all that decides the result.

    `vouched` has the hashes of weights that are known to be sound, for progress that has no checksum of its own.
    """

    task: FoldTask
    test: np.ndarray
    bags: Bags
    url: str
    key: str
    vouched: Collection[str] = ()
    device: str = "cpu"
    home: str | None = None
    released: Shipment | None = None

    def at_home(self, call: Callable[..., Any], *arguments: Any) -> Any:
        import ray

        if self.home is None or storage.is_remote(self.url) or self.home == this_node():
            return call(*arguments)
        with unwrapped():
            return ray.get(ray.remote(**on_node(self.home))(lambda: call(*arguments)).remote())

    def read(self) -> Progress | None:
        return Progress.from_bytes(self.at_home(storage.read_if_there, self.url), self.key, self.url)

    def load(self) -> Progress | None:
        """The progress so far, if it can be trusted."""
        progress = self.read()
        return progress if progress and progress.is_sound(self.vouched) else None

    @property
    def is_damaged(self) -> bool:
        return bool(data := storage.read_if_there(self.url)) and unpack_state(data, self.url) is None

    def finished(self) -> Progress | None:
        progress = self.load()
        return progress if progress and progress.is_finished else None

    def save(self, progress: Progress) -> None:
        self.at_home(storage.write, self.url, progress.to_bytes(self.key))


def fit_fold(job: FoldJob, threads: int, until: int | None = None) -> Progress:
    """The finished fit; or, `until` an epoch, the outputs of its best model so far. Either state is saved."""
    enter_worker()
    prepare_process(threads)
    progress = job.load()
    if until and progress and len(progress.history) >= until:  # It has gone further, so this part is made again.
        progress, save = None, None
    else:
        save = job.save
    if progress and progress.is_finished:
        return progress
    with ExitStack() as stack:
        released = stack.enter_context(job.released.received())[0] if job.released else None
        fit = Fit(job.task, job.bags, job.device, released)
    history = fit.run(progress, save, until)
    scored = {"val": job.task.val, "test": job.test}
    if job.task.design.task == "survival":  # Its threshold is a median over these rows too.
        scored["train"] = job.task.train
    outputs = {role: torch.from_numpy(fit.model.read_out(fit.logits(rows))) for role, rows in scored.items()}
    result = Progress.from_parts(history, model=fit.model.state_dict(), outputs=outputs)
    if fit.rank == 0 and save:
        save(fit.paused or result)
    return result


def fit_resources(workers: Workers, fits: int, bag_bytes: np.ndarray) -> tuple[int, float]:
    """The threads of one of `fits` that run side by side, and its share of a GPU."""
    most = workers.smallest if workers.elastic else min(workers.cpus // fits, workers.smallest)
    if workers.device == "cuda":
        return 1, 0.25 if bag_bytes.max() <= _SMALL_BAG_BYTES else 1
    return max(min(most, int(bag_bytes.mean() / _BYTES_PER_THREAD)), 1), 0


def workers_worth_starting(jobs: list[FoldJob], bag_bytes: np.ndarray, epochs: int | None = None) -> int:
    """By a low estimate of the work, so that only tiny fits queue behind one worker that has imported torch."""
    steps = sum(len(job.task.train) * (epochs or job.task.options.epochs) for job in jobs)
    return 1 + int(steps * (0.003 + 2e-8 * bag_bytes.mean()) / _WORKER_START_S)


def _fit_quietly(job: FoldJob, threads: int) -> None:
    fit_fold(job, threads)


def side_by_side(jobs: list[FoldJob], workers: Workers, bag_bytes: np.ndarray) -> Iterator[None]:
    """Yields as each fold ends. Folds outnumber cores by little, so all start together rather than leave one idle."""
    import ray

    cpus, (threads, gpus) = workers.cpus, fit_resources(workers, len(jobs), bag_bytes)
    is_crowded = cpus < len(jobs) < 3 * cpus and bag_bytes.mean() < 2**22 and not workers.elastic
    booked = int(100 / math.ceil(len(jobs) / cpus)) / 100 if is_crowded else threads
    task = ray.remote(num_cpus=booked, num_gpus=gpus, max_retries=TRIES - 1)(_fit_quietly)
    waiting, running, most = list(jobs), dict[Any, FoldJob](), workers_worth_starting(jobs, bag_bytes)
    passes, failures = {job.url: attempts() for job in jobs}, dict[str, Exception]()
    try:
        while waiting or running:
            while waiting and len(running) < most:
                if not next(passes[(job := waiting.pop(0)).url], False):
                    raise crashed(f"Fold {job.task.fold}", failures[job.url])
                running[task.remote(job, threads)] = job
            [ended], _ = ray.wait(list(running))
            job = running.pop(ended)
            try:
                with unwrapped():
                    ray.get(ended)
            except ray.exceptions.RayError as error:
                failures[job.url] = error
                waiting.insert(0, job)
            else:
                yield
    finally:
        abandon(list(running))


def data_parallel(jobs: list[FoldJob], workers: Workers, count: int) -> Iterator[None]:
    """One fold after another, each shared by `count` workers."""
    for job in jobs:
        run_group(partial(_fit_quietly, job), f"Fold {job.task.fold}", count, workers)
        yield
