"""One configuration on one fold, and the small file that says how it went."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, read_document, write_document
from pulmo_ray.base.predictions import Classified, with_outputs
from pulmo_ray.mil.fit import best_epoch
from pulmo_ray.mil.objectives import is_read_out
from pulmo_ray.pipelines.sweep.grid import Configuration
from pulmo_ray.pipelines.train.folds import jobs_of
from pulmo_ray.pipelines.train.workers import FoldJob, fit_fold
from pulmo_ray.stats.metrics import headline

FORMAT = Format(2, checksum_since=2)


@dataclass(frozen=True)
class Result:
    """`validation` and `loss` are of the kept epoch, on validation rows; its `outputs` are by role."""

    validation: float
    loss: float
    seconds: float
    history: list[list[float]]
    outputs: dict[str, np.ndarray]

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better. Scores that differ only by rounding tie."""
        return -round(float(np.nan_to_num(self.validation)), 9), self.loss


@dataclass(frozen=True)
class Trial:
    """Its files are named by all that decides its result. With `until`, it stops after that many epochs."""

    name: str
    job: FoldJob
    until: int | None = None

    @property
    def fold(self) -> int:
        return self.job.task.fold

    @property
    def url(self) -> str:
        return f"{self.job.url.rpartition('.')[0]}{f'-{self.until}' * bool(self.until)}.json"

    def read(self) -> Result | None:
        if (facts := read_document(self.url, FORMAT)) is None:
            return None
        rows = {"train": self.job.task.train, "val": self.job.task.val, "test": self.job.test}
        try:
            outputs = {role: np.array(facts.pop(role), float) for role in rows if role in facts or role != "train"}
            is_sound = all(len(values) == len(rows[role]) and is_read_out(values) for role, values in outputs.items())
            numbers = {name: float(facts[name]) for name in ("validation", "loss", "seconds")}
            return Result(**numbers, history=facts["history"], outputs=outputs) if is_sound else None
        except (ValueError, KeyError, TypeError):
            return None

    def run(self, threads: int) -> dict[str, Any]:
        started, task = time.perf_counter(), self.job.task
        progress = fit_fold(self.job, threads, self.until)
        outputs = progress.outputs
        found = with_outputs(task.truth.rows(task.val), outputs["val"])
        if isinstance(found, Classified):  # The fit's own loss may be weighted, and so not comparable.
            loss = float(-np.log(found.probability[found.truth].clip(1e-300)).mean())
        else:
            loss = best_epoch(progress.history, task.options).val_loss
        scores: dict[str, Any] = {"validation": headline(found), "loss": loss, "seconds": time.perf_counter() - started}
        lists = {role: values.tolist() for role, values in outputs.items()}
        self.job.at_home(partial(write_document, self.url, FORMAT, **scores, history=progress.history, **lists))
        return scores


def trials_of(configuration: Configuration, out: str, vouched: list[str]) -> list[Trial]:
    return [
        Trial(configuration.name, replace(job, url=storage.join(out, "trials", f"{job.key[:24]}.safetensors")))
        for job in jobs_of(configuration.plan, out, vouched)
    ]
