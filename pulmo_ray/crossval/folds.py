"""One configuration's fit on one fold: the key that it is known by, its checkpoint, and the fit itself."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pulmo_ray.base import storage
from pulmo_ray.base.devices import place_in_group, prepare_process
from pulmo_ray.base.documents import key_for
from pulmo_ray.base.executor import Weights, run_here
from pulmo_ray.base.format_1_keys import format_1_key, spell_record
from pulmo_ray.base.plug_ins import code_digest
from pulmo_ray.base.states import unpack_state
from pulmo_ray.base.threads import map_ahead
from pulmo_ray.cohort.splits import ROLES
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.plan import FOCUS_MM, HELD_OUT
from pulmo_ray.encoders.weights import digest
from pulmo_ray.features.bags import Bags
from pulmo_ray.mil.card import find_card, fold_file
from pulmo_ray.mil.checkpoint import FoldCheckpoint
from pulmo_ray.mil.fit import Fit, FoldSetup
from pulmo_ray.mil.model import Model, ensemble
from pulmo_ray.mil.registry import aggregator_spec, code_version
from pulmo_ray.mil.solve import solve
from pulmo_ray.tasks.registry import AnyTask


@dataclass(frozen=True)
class FoldJob:
    """One fold to fit.

    Attributes:
        url: Where its checkpoint is kept.
        keys: Hashes of all that decides its result. The first is written, and any is accepted.
        vouched: Hashes of weights that are known to be sound, for a checkpoint without a checksum of its own.
        device, run_on_driver, released: Given by the executor that runs it.
    """

    setup: FoldSetup
    test: np.ndarray
    bags: Bags
    url: str
    keys: tuple[str, ...]
    vouched: Collection[str] = ()
    device: str = "cpu"
    run_on_driver: Callable[..., Any] = run_here
    released: Weights | None = None

    @property
    def task(self) -> AnyTask:
        return self.setup.design.make_task()

    @property
    def rows(self) -> dict[str, np.ndarray]:
        """The samples whose outputs are kept, by role."""
        rows = {"train": self.setup.train, "val": self.setup.val, "test": self.test}
        rows = {role: rows[role] for role in self.task.scored_roles}
        return rows | {HELD_OUT: np.r_[self.setup.train, self.setup.val]} if self.is_solver else rows

    @property
    def is_solver(self) -> bool:
        return aggregator_spec(self.setup.design.aggregator).is_solver

    def access(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Read or write a file in the output folder, which on a cluster may be on the driver's own disk."""
        return call(*arguments) if storage.is_remote(self.url) else self.run_on_driver(call, *arguments)

    def read(self) -> FoldCheckpoint | None:
        return FoldCheckpoint.from_bytes(self.access(storage.read_if_there, self.url), self.keys, self.url)

    def load(self) -> FoldCheckpoint | None:
        """Read the checkpoint, if it can be trusted."""
        checkpoint = self.read()
        return checkpoint if checkpoint and checkpoint.is_sound(self.task, self.vouched) else None

    def finished(self) -> FoldCheckpoint | None:
        checkpoint = self.load()
        return checkpoint if checkpoint and checkpoint.is_finished else None

    @property
    def is_damaged(self) -> bool:
        data = storage.read_if_there(self.url)
        return bool(data) and unpack_state(data, self.url) is None

    def save(self, checkpoint: FoldCheckpoint) -> None:
        self.access(storage.write, self.url, checkpoint.to_bytes(self.keys[0]))


def fit_fold(job: FoldJob, threads: int, until: int | None = None) -> FoldCheckpoint:
    """Fit a fold to the end, or `until` an epoch. Save its state, and return the best model so far with its outputs."""
    prepare_process(threads)
    checkpoint, save = job.load(), job.save
    # If it has gone further already, this part is made again and not saved.
    is_repeat = bool(until and checkpoint and len(checkpoint.history) >= until and not job.is_solver)
    if checkpoint and checkpoint.is_finished and not is_repeat:
        return checkpoint
    if job.is_solver:
        result = _solved(job)
        if place_in_group()[0] == 0:
            save(result)
        return result
    with ExitStack() as stack:
        released = stack.enter_context(job.released.received())[0] if job.released else None
        fit = Fit(job.setup, job.bags, job.device, released)
    history = fit.run(until=until) if is_repeat else fit.run(checkpoint, save, until)
    outputs = {role: torch.from_numpy(fit.model.read_out(fit.logits(rows))) for role, rows in job.rows.items()}
    result = FoldCheckpoint.from_parts(history, model=fit.model.state_dict(), outputs=outputs)
    if fit.rank == 0 and not is_repeat:
        save(fit.paused or result)
    return result


def _solved(job: FoldJob) -> FoldCheckpoint:
    model, held_out, summary = solve(job.setup, job.bags)
    readings = [ensemble([model], bag) for bag in map_ahead(job.bags, job.test.tolist())]
    train, val = np.split(held_out, [len(job.setup.train)])
    found = {"train": train, "val": val, HELD_OUT: held_out, "test": np.array([own.outputs for own in readings])}
    outputs = {role: torch.tensor(found[role]) for role in job.rows}
    if None not in (sizes := [reading.focus_mm for reading in readings]):
        outputs[FOCUS_MM] = torch.tensor(sizes, dtype=torch.float64)
    return FoldCheckpoint.from_parts([summary], model=model.state_dict(), outputs=outputs)


def vouched_weights(out: str) -> list[str]:
    """List the hashes of the weights in a run's finished model."""
    card = find_card(storage.join(out, "model"))
    return card.weights if card else []


def jobs_of(configuration: Configuration, out: str, vouched: Collection[str] = ()) -> list[FoldJob]:
    data, features, options = configuration.data, configuration.features, configuration.point.options
    design, revision = configuration.architecture, aggregator_spec(configuration.aggregator).revision
    weights = ""
    if configuration.released:
        Model(design).net.load_released(configuration.released)  # Weights that do not fit are refused now.
        weights = digest(configuration.released)
    if code := code_version(design.aggregator):  # The same code may build other layers, from other arguments.
        net = Model(design).net
        code += code_digest({type(part) for part in net.modules()}) + repr(net)
    shape = design.model_dump(exclude={"classes", "positive"})
    truth = data.truth.frame().drop(columns="positive", errors="ignore")  # That plays no part in a fit.
    jobs = []
    for fold in range(data.folds):
        train, val, test = roles = [data.rows(fold, role) for role in ROLES]
        outcomes = truth.iloc[np.r_[train, val]].to_csv(index=False)
        slides = [features.keys[rows].tolist() for rows in roles]
        parts = {"model": shape, "revision": revision, "options": options, "weights": weights}
        keys = [key_for(code=code, fold=fold, slides=slides, outcomes=outcomes, **parts)]
        if revision == 1 and not design.code:
            slides = [features.format_1_keys[rows].tolist() for rows in roles]
            keys.append(format_1_key(fold, spell_record("Architecture", shape), options, weights, slides, outcomes))
        setup = FoldSetup(fold, design, options, data.truth, train, val)
        url = storage.join(out, "progress", fold_file(fold))
        jobs.append(FoldJob(setup, test, features.bags, url, tuple(keys), vouched))
    return jobs
