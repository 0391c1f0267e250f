"""Fit the folds that a run's folder does not hold already."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.documents import key_for
from pulmo_ray.base.outcome import say
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.encoders.weights import digest
from pulmo_ray.mil.card import Architecture, delete_folds_from, find_card, fold_file
from pulmo_ray.mil.fit import FoldTask
from pulmo_ray.mil.model import Model
from pulmo_ray.mil.objectives import BINS
from pulmo_ray.mil.progress import Progress
from pulmo_ray.pipelines.runtime.nodes import find_workers, this_node
from pulmo_ray.pipelines.runtime.paths import require_visible
from pulmo_ray.pipelines.runtime.progress import progress_bar
from pulmo_ray.pipelines.runtime.session import ray_session
from pulmo_ray.pipelines.runtime.shipping import Shipment
from pulmo_ray.pipelines.train.plan import Plan
from pulmo_ray.pipelines.train.workers import FoldJob, data_parallel, side_by_side


def design_of(plan: Plan) -> Architecture:
    classes = plan.task.cohort.classes
    return Architecture(
        aggregator=plan.aggregator,
        settings=plan.settings,
        width=plan.features.width,
        outputs=len(classes) or BINS,
        task="classification" if classes else "survival",
    )


def vouched_weights(out: str) -> list[str]:
    """The hashes of the weights in a run's finished model."""
    card = find_card(storage.join(out, "model"))
    return card.weights if card else []


def jobs_of(plan: Plan, out: str, vouched: Collection[str] = ()) -> list[FoldJob]:
    task, design, bags, jobs = plan.task, design_of(plan), plan.features.bags, []
    if plan.released:
        Model(design).net.load_released(plan.released)
    weights = digest(plan.released) if plan.released else ""
    outcomes = task.truth.frame().drop(columns="positive", errors="ignore")  # It plays no part in a fit.
    for fold in range(task.folds):
        train, val, test = (task.rows(fold, role) for role in ("train", "val", "test"))
        slides = [plan.features.keys[rows].tolist() for rows in (train, val, test)]
        key = key_for(fold, design, plan.options, weights, slides, outcomes.iloc[np.r_[train, val]].to_csv(index=False))
        url = storage.join(out, "progress", fold_file(fold))
        jobs.append(
            FoldJob(FoldTask(fold, design, plan.options, task.truth, train, val), test, bags, url, key, vouched)
        )
    return jobs


def placed(plan: Plan, device: str) -> Callable[[FoldJob], FoldJob]:
    """What makes a job ready to be sent to the running Ray."""
    released = Shipment.of([plan.released], digest(plan.released)) if plan.released else None
    return partial(replace, device=device, home=this_node(), released=released)


def fit_folds(plan: Plan, config: TrainConfig) -> list[Progress]:
    jobs = jobs_of(plan, config.out, vouched_weights(config.out))
    earlier = [job.finished() for job in jobs]
    if left := [job for job, done in zip(jobs, earlier, strict=True) if not done]:
        say(*(f"{job.url} is damaged, so fold {job.task.fold} is fitted again." for job in left if job.is_damaged))
        with ray_session(config.address):
            _fit(left, plan, config)
    delete_folds_from(storage.join(config.out, "progress"), len(jobs))
    return [progress for job, done in zip(jobs, earlier, strict=True) if (progress := done or job.finished())]


def _fit(jobs: list[FoldJob], plan: Plan, config: TrainConfig) -> None:
    workers = find_workers(config.device)
    require_visible(files[0] for files in plan.features.files)
    jobs = list(map(placed(plan, workers.device), jobs))
    if config.workers > 1:
        ending = data_parallel(jobs, workers, config.workers)
    else:
        ending = side_by_side(jobs, workers, plan.features.bag_bytes)
    with progress_bar("train", "folds", len(jobs)) as bar:
        for _ in ending:
            bar.update()
