"""Which trials are run, how they went, and what is chosen from them. Test rows decide nothing here."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, PulmoError, WorkerError, format_list
from pulmo_ray.base.executor import OpenExecutor
from pulmo_ray.base.manifest import Output
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.crossval.grid import Configuration, Point, fit_options
from pulmo_ray.crossval.monitor import Monitor, log_trial
from pulmo_ray.crossval.scheduler import Scheduler
from pulmo_ray.crossval.trials import Trial, TrialResult, sweep_trials
from pulmo_ray.mil.checkpoint import FoldCheckpoint

LINEAR_AGGREGATOR = "mean"


class SweepState:
    """A sweep's trials and their results.

    `results` and `failures` are by configuration name and fold. A `pruned` trial has its early result.
    """

    def __init__(self, scheduler: Scheduler, config: SweepConfig) -> None:
        self.scheduler, self.config = scheduler, config
        self.grid, self.data = scheduler.grid, scheduler.data
        self.trials = sweep_trials(self.grid.values(), config.out)
        self.results: dict[tuple[str, int], TrialResult] = {}
        self.failures: dict[tuple[str, int], str] = {}
        self.pruned: set[tuple[str, int]] = set()

    def _unfinished(self, trials: list[Trial]) -> list[Trial]:
        """Return the trials that have no result, and take in the results of the others."""
        listed = {file.url for file in storage.list_files(storage.join(self.config.out, "trials"))}
        with ThreadPoolExecutor(16) as pool:
            found = list(pool.map(lambda trial: trial.read() if trial.url in listed else None, trials))
        self.results |= {(t.name, t.fold): result for t, result in zip(trials, found, strict=True) if result}
        return [trial for trial, result in zip(trials, found, strict=True) if not result]

    def run(self, output: Output) -> None:
        """Train what has no result yet, and give every trial its curves in TensorBoard."""
        logged: set[tuple[str, int]] = set()
        self.advance(partial(self._train, output=output, logged=logged))
        for name, fold in self.results.keys() - logged:
            log_trial(output, self.grid[name], self.trials[name][fold], self.results[name, fold])

    def advance(self, train: Callable[[list[Trial]], None]) -> None:
        """Give `train` the trials that have no result yet. With pruning, do so in two rounds."""
        until = self.config.prune
        train(self._unfinished([replace(trial, until=until) for own in self.trials.values() for trial in own]))
        if until:
            for fold in range(self.data.folds):
                ranked = self._ranked(fold)
                self.pruned |= {(name, fold) for name in ranked[max(math.ceil(len(ranked) / 3), 2) :]}
            early = {key: self.results.pop(key) for key in self.results.keys() - self.pruned}
            train(self._unfinished([self.trials[name][fold] for name, fold in sorted(early)]))
            for key in early.keys() & self.results.keys():
                self.results[key] = replace(self.results[key], seconds=self.results[key].seconds + early[key].seconds)

    def _train(self, trials: list[Trial], output: Output, logged: set[tuple[str, int]]) -> None:
        monitor = Monitor(len(trials), self.data.folds, self.means)

        def ended(trial: Trial, failure: PulmoError | None) -> None:
            monitor.ended += 1
            if not failure and (result := trial.read()):
                self.results[trial.name, trial.fold] = result
                log_trial(output, self.grid[trial.name], trial, result)
                logged.add((trial.name, trial.fold))
            else:
                self.failures[trial.name, trial.fold] = str(failure or "its result was not saved")
                monitor.failed += 1

        if trials:
            self.scheduler.run(trials, ended, monitor.show)
            monitor.close()

    def _ranked(self, fold: int) -> list[str]:
        names = [name for name in self.grid if (name, fold) in self.results and (name, fold) not in self.pruned]
        return sorted(names, key=lambda name: (self.results[name, fold].rank, name))

    def chosen(self) -> list[str]:
        """Name, for each fold, the best on that fold's validation rows."""
        if not self.complete:
            raise InputError(f"No configuration finished every fold. {format_list(self.failure_texts, 3)}")
        ranked = [self._ranked(fold) for fold in range(self.data.folds)]
        if not all(ranked):
            raise InputError(
                f"In fold {ranked.index([])}, every trial that was not pruned failed. "
                f"{format_list(self.failure_texts, 3)}"
            )
        return [names[0] for names in ranked]

    def means(self) -> pd.DataFrame:
        """Tabulate the configurations, with the leader first.

        The best mean validation score, and then the least loss.
        """
        rows = [
            (name, r.validation, r.loss, r.seconds, (name, f) in self.pruned)
            for (name, f), r in sorted(self.results.items())
        ]
        by_name = pd.DataFrame(rows, columns=["name", "validation", "loss", "seconds", "pruned"]).groupby("name")
        table = by_name[["validation", "loss"]].mean().join(by_name[["seconds", "pruned"]].sum())
        table = table.assign(folds=by_name.size(), order=-table["validation"].astype(float).round(9))
        return table.sort_values(["order", "loss", "name"]).drop(columns="order")

    @property
    def complete(self) -> list[str]:
        """The configurations that have a result for every fold, the leader first."""
        table = self.means()
        return list(table.index[table["folds"] == self.data.folds])

    @property
    def failure_texts(self) -> list[str]:
        return [f"{name}, fold {fold}: {why}" for (name, fold), why in sorted(self.failures.items())]

    def outputs(self, names: list[str]) -> list[dict[str, np.ndarray]]:
        """Return each fold's outputs, from the configuration that is named for it."""
        return [self.results[name, fold].outputs for fold, name in enumerate(names)]

    def linear_baseline(self, open_executor: OpenExecutor) -> list[dict[str, np.ndarray]]:
        """Return each fold's outputs of `mean`, on the leader's encoder.

        Unless it is in the grid, no fold chooses it.
        """
        leader = self.grid[self.complete[0] if self.complete else self.chosen()[0]]
        if all(configuration.aggregator == LINEAR_AGGREGATOR for configuration in self.grid.values()):
            return []
        options = fit_options(self.config, batch=self.config.batch or self.config.workers)
        baseline = Configuration(self.data, leader.encoder, Point(LINEAR_AGGREGATOR, {}, options, {}), None)
        [trials] = sweep_trials([baseline], self.config.out).values()
        if None in (results := [trial.read() for trial in trials]):
            return [fit.outputs for fit in Scheduler([baseline], open_executor).checkpoints(trials)]
        return [result.outputs for result in results if result]

    def fits(self, name: str) -> list[FoldCheckpoint]:
        """Return a configuration's finished models. Folds that were pruned, or have lost their weights, are trained."""
        try:
            return self.scheduler.checkpoints(self.trials[name])
        except (InputError, WorkerError) as error:
            raise InputError(f"{name} leads, but could not be trained to the end: {error}") from error
