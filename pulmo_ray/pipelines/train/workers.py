"""One fold's fit, as a Ray task or on a group of Ray Train workers."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pulmo_ray.base import storage
from pulmo_ray.base.devices import prepare_process
from pulmo_ray.base.errors import OutageError, PulmoError
from pulmo_ray.features.bags import Bags
from pulmo_ray.mil.fit import Fit, FoldTask
from pulmo_ray.mil.progress import Progress
from pulmo_ray.pipelines.runtime.resources import Node
from pulmo_ray.pipelines.runtime.session import enter_worker
from pulmo_ray.pipelines.runtime.shipping import Shipment
from pulmo_ray.pipelines.runtime.stream import TRIES

# A thread more pays only on bags of about this many bytes for each.
_BYTES_PER_THREAD = 2**20


@dataclass(frozen=True)
class FoldJob:
    """Progress is kept at `url`, which the `home` node can reach, under a `key` of all that decides the result."""

    task: FoldTask
    test: np.ndarray
    bags: Bags
    url: str
    key: str
    device: str = "cpu"
    threads: int = 1
    home: str | None = None
    released: Shipment | None = None

    def _at_home(self, call: Callable[..., Any], *arguments: Any) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if self.home is None or storage.is_remote(self.url) or self.home == ray.get_runtime_context().get_node_id():
            return call(*arguments)
        there = NodeAffinitySchedulingStrategy(self.home, soft=False)
        return ray.get(ray.remote(lambda: call(*arguments)).options(num_cpus=0, scheduling_strategy=there).remote())

    def load(self) -> Progress | None:
        return Progress.from_bytes(self._at_home(_read_if_there, self.url), self.key)

    def save(self, progress: Progress) -> None:
        self._at_home(storage.write, self.url, progress.to_bytes(self.key))


def _read_if_there(url: str) -> bytes:
    return storage.read(url) if storage.stat(url) else b""


def fit_fold(job: FoldJob) -> None:
    enter_worker()
    prepare_process(job.threads)
    progress = job.load()
    if progress and progress.is_finished:
        return
    with ExitStack() as stack:
        released = stack.enter_context(job.released.received())[0] if job.released else None
        fit = Fit(job.task, job.bags, job.device, released)
    history = fit.run(progress, job.save)
    scored = {"val": job.task.val, "test": job.test}
    outputs = {role: torch.from_numpy(fit.model.read_out(fit.logits(rows))) for role, rows in scored.items()}
    if fit.rank == 0:
        job.save(Progress.from_parts(history, model=fit.model.state_dict(), outputs=outputs))


def _crashed(job: FoldJob, error: Exception) -> OutageError:
    cause = str(error).strip().splitlines()[-1]
    return OutageError(
        f"Fold {job.task.fold} failed {TRIES} times ({cause}). Finished work is kept; run again to resume."
    )


def _cores(nodes: list[Node]) -> tuple[int, int]:
    """Those of the whole cluster, and of the smallest node that has any."""
    return sum(node.cpus for node in nodes), min((node.cpus for node in nodes if node.cpus), default=1)


def side_by_side(jobs: list[FoldJob], nodes: list[Node], bag_bytes: float) -> Iterator[None]:
    """Yields as each fold ends. Folds outnumber cores by little, so all start together rather than leave one idle."""
    import ray

    cpus, smallest = _cores(nodes)
    threads = max(min(cpus // len(jobs), smallest, int(bag_bytes / _BYTES_PER_THREAD)), 1)
    per_core = math.ceil(len(jobs) / cpus) if 0 < cpus < len(jobs) < 3 * cpus and bag_bytes < 2**22 else 1
    gpus = 1 if jobs[0].device == "cuda" else 0
    task = ray.remote(
        num_cpus=threads if per_core == 1 else int(100 / per_core) / 100, num_gpus=gpus, max_retries=TRIES - 1
    )(fit_fold)
    running = {task.remote(replace(job, threads=threads)): job for job in jobs}
    try:
        while running:
            [ended], _ = ray.wait(list(running))
            job = running.pop(ended)
            try:
                ray.get(ended)
            except PulmoError as error:
                raise error.cause from None  # type: ignore[attr-defined]
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
                raise _crashed(job, error) from error
            yield
    finally:
        for reference in running:
            ray.cancel(reference, force=True)


def data_parallel(jobs: list[FoldJob], nodes: list[Node], workers: int) -> Iterator[None]:
    """One fold after another, each shared by the workers. A restarted group goes on from the saved progress."""
    import ray
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    cpus, smallest = _cores(nodes)
    threads, use_gpu = max(min(cpus // workers, smallest), 1), jobs[0].device == "cuda"
    booked = {"CPU": min(int(100 * cpus / workers) / 100, 1) or 1} | ({"GPU": 1} if use_gpu else {})
    for job in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            trainer = TorchTrainer(
                lambda config: fit_fold(ray.get(config["job"])),
                train_loop_config={"job": ray.put(replace(job, threads=threads))},
                scaling_config=ScalingConfig(num_workers=workers, use_gpu=use_gpu, resources_per_worker=booked),
                run_config=RunConfig(storage_path=scratch, failure_config=FailureConfig(max_failures=TRIES - 1)),
            )
            try:
                trainer.fit()
            except TrainingFailedError as error:
                for failure in getattr(error, "worker_failures", {}).values():
                    if isinstance(failure, PulmoError):
                        raise failure from None
                raise _crashed(job, error) from error
        yield
