"""The one loop of `train` and `sweep`: find the unfinished trials, size them, submit them, and collect them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from pulmo_ray.base.errors import GpuFullError, InputError, PulmoError, pluralize
from pulmo_ray.base.executor import Booking, Executor, OpenExecutor, Workers
from pulmo_ray.base.outcome import say
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.trials import Trial
from pulmo_ray.encoders.weights import digest
from pulmo_ray.mil.checkpoint import FoldCheckpoint
from pulmo_ray.mil.registry import AGGREGATORS, aggregator_spec

# A thread more pays only on bags of about this many bytes for each.
_BYTES_PER_THREAD = 2**20
# What a fit takes of a GPU: its process, and for each tile of abmil's largest bag. A fit on a card that is shared may
# also keep an eighth of the memory for bags.
_GPU_PROCESS_BYTES, _GPU_TILE_BYTES, _GPU_USABLE = 1e9, 12e3, 0.5
_WORKER_START_S, _RAY_START_S, _FEW_TRIALS = 4, 20, 10
_LIGHT_BAG_BYTES = 2**22


class Scheduler:
    """Runs the trials of a grid of configurations. An executor is opened only when there is work."""

    def __init__(self, grid: Iterable[Configuration], open_executor: OpenExecutor) -> None:
        self.grid = {configuration.name: configuration for configuration in grid}
        self.data = next(iter(self.grid.values())).data
        self._open_executor = open_executor

    def run(
        self, trials: list[Trial], ended: Callable[[Trial, PulmoError | None], None], waiting: Callable[[], None]
    ) -> None:
        """Run trials. `ended` is told of each with its failure or None, and `waiting` is called meanwhile."""
        # The slowest aggregators go first, so that the run does not end on one.
        ranks = {name: -rank for rank, name in enumerate(AGGREGATORS)}
        trials = sorted(trials, key=lambda trial: ranks.get(trial.job.setup.design.aggregator, -len(ranks)))
        with self._open_executor(self._is_small(trials)) as executor:
            executor.require_visible(files[0] for features in self.data.features.values() for files in features.files)
            jobs, booking = self._placed(trials, executor), self._booking(trials, executor.workers)
            too_large = []

            def shared_ended(number: int, failure: PulmoError | None) -> None:
                if isinstance(failure, GpuFullError) and booking.gpus < 1:
                    too_large.append(number)
                else:
                    ended(trials[number], failure)

            executor.run(jobs, booking, shared_ended, waiting)
            if too_large:
                say(f"{pluralize(len(too_large), 'fit')} ran out of memory on a shared GPU. Each now gets a whole one.")
                again, whole = [jobs[number] for number in too_large], replace(booking, gpus=1)
                executor.run(again, whole, lambda number, failure: ended(trials[too_large[number]], failure), waiting)

    def checkpoints(self, trials: list[Trial]) -> list[FoldCheckpoint]:
        """Return the trials' finished fits. Those that are missing are made, and any failure is raised."""
        found = {trial.fold: trial.job.finished() for trial in trials}
        if left := [trial for trial in trials if not found[trial.fold]]:
            say(*(f"{t.job.url} is damaged, so fold {t.fold} is fitted again." for t in left if t.job.is_damaged))
            with progress_bar("train", "folds", len(left)) as bar:

                def ended(trial: Trial, failure: PulmoError | None) -> None:
                    if failure:
                        raise failure
                    found[trial.fold] = trial.job.finished()
                    bar.update()

                self.run(left, ended, lambda: None)
        if lost := [trial.job.url for trial in trials if not found[trial.fold]]:
            raise InputError(f"{lost[0]} was deleted or changed while the run went on. Run it again.")
        return list(filter(None, found.values()))

    def _placed(self, trials: list[Trial], executor: Executor) -> list[Trial]:
        files = {self.grid[trial.name].released for trial in trials}
        shared = {file: executor.share_weights([file], digest(file)) for file in files if file}
        place = partial(replace, device=executor.workers.device, run_on_driver=executor.run_on_driver)
        weights = {name: shared.get(own.released) if own.released else None for name, own in self.grid.items()}
        return [replace(trial, job=place(trial.job, released=weights[trial.name])) for trial in trials]

    @property
    def _bag_bytes(self) -> np.ndarray:
        return np.concatenate([features.bag_bytes for features in self.data.features.values()])

    def _is_small(self, trials: list[Trial]) -> bool:
        """Whether the work would be done before Ray and its workers had started. A solver counts as three epochs."""
        jobs = [trial.job for trial in trials]
        steps: float = sum(len(job.setup.train) * (3 if job.is_solver else job.setup.options.epochs) for job in jobs)
        steps *= max(aggregator_spec(job.setup.design.aggregator).heft for job in jobs)
        return len(jobs) <= _FEW_TRIALS and steps * (0.002 + 1e-8 * self._bag_bytes.mean()) < _RAY_START_S

    def _gpu_share(self, card_bytes: float) -> float:
        """Choose each fit's share of a GPU.

        Ray does not divide a card's memory, so fits share one only if that many of the largest would fit on it.
        """
        needs = []
        for own in self.grid.values():
            tiles = own.features.bag_bytes.max() / (2 * own.features.width)
            # Beside the weights are their gradients, Adam's two moments and a copy in half precision.
            weights = 5 * own.released.stat().st_size if own.released else 0
            needs.append(_GPU_PROCESS_BYTES + weights + tiles * _GPU_TILE_BYTES * aggregator_spec(own.aggregator).heft)
        return next((share for share in (0.25, 0.5) if max(needs) <= share * _GPU_USABLE * card_bytes), 1)

    def _booking(self, trials: list[Trial], workers: Workers) -> Booking:
        bag_bytes = self._bag_bytes
        # By a low estimate of the work, so that only tiny fits queue behind one worker that has imported torch.
        steps = sum(len(trial.job.setup.train) * (trial.until or trial.job.setup.options.epochs) for trial in trials)
        at_once = 1 + int(steps * (0.003 + 2e-8 * bag_bytes.mean()) / _WORKER_START_S)
        is_light = bool(bag_bytes.mean() < _LIGHT_BAG_BYTES)
        if workers.device == "cuda" and not all(trial.job.is_solver for trial in trials):
            return Booking(1, self._gpu_share(workers.gpu_memory), at_once, is_light)
        # By all trials, not those that are left, so that a resumed run computes as the first did.
        cores = workers.smallest
        if not workers.elastic:
            cores = min(workers.cpus // (len(self.grid) * self.data.folds), cores)
        return Booking(max(min(cores, int(bag_bytes.mean() / _BYTES_PER_THREAD)), 1), 0, at_once, is_light)
