"""One configuration on one fold, and the small file that says how it went."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pulmo_ray.base import storage
from pulmo_ray.base.devices import place_in_group
from pulmo_ray.base.documents import Format, read_document
from pulmo_ray.base.errors import GpuFullError
from pulmo_ray.base.names import base_name
from pulmo_ray.crossval.folds import FoldJob, fit_fold, jobs_of, vouched_weights
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.plan import FOCUS_MM
from pulmo_ray.mil.fit import best_epoch

FORMAT = Format(2, checksum_since=2)
_NAME_LENGTH = 24


@dataclass(frozen=True)
class TrialResult:
    """How a trial went. `validation` and `loss` are of the kept epoch, and its `outputs` are by role."""

    validation: float
    loss: float
    seconds: float
    history: list[list[float]]
    outputs: dict[str, np.ndarray]

    @property
    def rank(self) -> tuple[float, float]:
        """The key by which trials are sorted, the best first. Scores that differ only by rounding tie."""
        return -round(float(np.nan_to_num(self.validation)), 9), self.loss


@dataclass(frozen=True)
class Trial:
    """A job for an executor. With `until`, it stops after that many epochs.

    A sweep's trial `is_recorded` in a small file, so that its checkpoint need not be read again.
    """

    name: str
    settings: dict[str, Any]
    job: FoldJob
    is_recorded: bool = False
    until: int | None = None

    @property
    def fold(self) -> int:
        return self.job.setup.fold

    @property
    def title(self) -> str:
        return f"Fold {self.fold}"

    @property
    def facts(self) -> dict[str, Any]:
        return self.settings | {"fold": self.fold}

    @property
    def url(self) -> str:
        stem = self.job.url.rpartition(".")[0]
        return f"{stem}-{self.until}.json" if self.until else f"{stem}.json"

    def read(self) -> TrialResult | None:
        """Read the record, or return None if it is missing or damaged."""
        if (facts := read_document(self.url, FORMAT)) is None:
            return None
        rows = self.job.rows
        try:
            # Version 1 has no outputs for training rows.
            outputs = {role: np.array(facts[role], float) for role in rows if role in facts or role != "train"}
            sizes = {FOCUS_MM: np.array(facts[FOCUS_MM], float)} if FOCUS_MM in facts else {}
            numbers = {name: float(facts[name]) for name in ("validation", "loss", "seconds")}
            result = TrialResult(**numbers, history=facts["history"], outputs=outputs | sizes)
        except (ValueError, KeyError, TypeError):
            return None
        is_sound = all(self.job.task.is_read_out(own) and len(own) == len(rows[role]) for role, own in outputs.items())
        return result if is_sound else None

    def run(self, threads: int) -> dict[str, float]:
        started, setup, task = time.perf_counter(), self.job.setup, self.job.task
        try:
            checkpoint = fit_fold(self.job, threads, self.until)
        except torch.OutOfMemoryError as error:
            raise GpuFullError(
                f"{self.name} does not fit the GPU's memory. Use a larger card, another aggregator, or --device cpu."
            ) from error
        found = task.with_outputs(setup.truth.rows(setup.val), checkpoint.outputs["val"])
        loss = task.comparable_loss(found, best_epoch(checkpoint.history, setup.options).val_loss)
        scores = {"validation": task.score(found), "loss": loss, "seconds": time.perf_counter() - started}
        if self.is_recorded and place_in_group()[0] == 0:
            outputs = {role: values.tolist() for role, values in checkpoint.outputs.items()}
            self.job.access(storage.write, self.url, FORMAT.encode(scores | outputs | {"history": checkpoint.history}))
        return scores


def train_trials(configuration: Configuration, out: str) -> list[Trial]:
    """Make the trials of `train`, whose checkpoints are named by their fold."""
    jobs = jobs_of(configuration, out, vouched_weights(out))
    return [Trial(configuration.name, configuration.facts, job) for job in jobs]


def sweep_trials(configurations: Iterable[Configuration], out: str) -> dict[str, list[Trial]]:
    """Make each configuration's trials, whose files are named by their key."""
    folder, vouched = storage.join(out, "trials"), vouched_weights(out)
    stored = {base_name(file.url)[:_NAME_LENGTH] for file in storage.list_files(folder)}
    trials = defaultdict(list)
    for configuration in configurations:
        for job in jobs_of(configuration, out, vouched):
            names = [key[:_NAME_LENGTH] for key in job.keys]
            name = next((name for name in names if name in stored), names[0])
            placed = replace(job, url=storage.join(folder, f"{name}.safetensors"))
            trials[configuration.name].append(Trial(configuration.name, configuration.facts, placed, is_recorded=True))
    return dict(trials)
