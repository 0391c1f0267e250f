"""Fit the folds that a run's folder does not hold already."""

import hashlib
from dataclasses import replace

import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.config.train import FitOptions, TrainConfig
from pulmo_ray.encoders.weights import digest
from pulmo_ray.features.bags import Bags
from pulmo_ray.mil.fit import FoldTask
from pulmo_ray.mil.model import Architecture, Model
from pulmo_ray.mil.objectives import BINS
from pulmo_ray.mil.progress import Progress
from pulmo_ray.pipelines.runtime.progress import progress_bar
from pulmo_ray.pipelines.runtime.resources import choose_device, live_nodes
from pulmo_ray.pipelines.runtime.session import is_private, ray_session
from pulmo_ray.pipelines.runtime.shipping import Shipment
from pulmo_ray.pipelines.train.plan import Plan
from pulmo_ray.pipelines.train.workers import FoldJob, data_parallel, side_by_side


def design_of(plan: Plan) -> Architecture:
    classes = plan.cohort.classes
    design = Architecture(
        aggregator=plan.aggregator,
        settings=plan.settings,
        width=plan.width,
        outputs=len(classes) or BINS,
        task="classification" if classes else "survival",
    )
    if plan.released:
        Model(design).net.load_released(plan.released)
    return design


def _jobs(plan: Plan, design: Architecture, config: TrainConfig, weights: str) -> list[FoldJob]:
    values = config.model_dump(include=set(FitOptions.model_fields)) | {"batch": config.batch or config.workers}
    options, bags, jobs = FitOptions(**values), Bags(plan.files, config.cache_gb), []
    slides = plan.cohort.samples["slides"].map(lambda names: [plan.infos[name].model_dump_json() for name in names])
    outcomes = plan.truth.frame()
    for fold in range(plan.folds):
        train, val, test = (plan.rows(fold, role) for role in ("train", "val", "test"))
        inputs = (
            [slides[rows].tolist() for rows in (train, val, test)],
            outcomes.iloc[np.r_[train, val]].to_csv(index=False),
        )
        key = hashlib.sha256(repr((design, options, weights, inputs)).encode()).hexdigest()
        url = storage.join(config.out, "progress", f"fold_{fold}.safetensors")
        jobs.append(FoldJob(FoldTask(fold, design, options, plan.truth, train, val), test, bags, url, key))
    return jobs


def _finished(job: FoldJob) -> Progress | None:
    progress = job.load()
    return progress if progress and progress.is_finished else None


def fit_folds(plan: Plan, design: Architecture, config: TrainConfig) -> list[Progress]:
    weights = digest(plan.released) if plan.released else ""
    jobs = _jobs(plan, design, config, weights)
    earlier = [_finished(job) for job in jobs]
    if left := [job for job, done in zip(jobs, earlier, strict=True) if not done]:
        with ray_session(config.address):
            _fit(left, plan, config, weights)
    return [progress for job, done in zip(jobs, earlier, strict=True) if (progress := done or _finished(job))]


def _fit(jobs: list[FoldJob], plan: Plan, config: TrainConfig, weights: str) -> None:
    import ray

    nodes = list(live_nodes().values())
    device = choose_device(config.device, nodes)
    if device == "cuda" and is_private() and config.workers > (gpus := sum(node.gpus for node in nodes)):
        raise InputError(f"--workers {config.workers}: each needs a GPU, and this machine has {gpus}.")
    released = Shipment.of([plan.released], weights) if plan.released else None
    jobs = [
        replace(job, device=device, home=ray.get_runtime_context().get_node_id(), released=released) for job in jobs
    ]
    bag_bytes = float(np.mean([sum(file.size for file in files) for files in plan.files]))
    ending = data_parallel(jobs, nodes, config.workers) if config.workers > 1 else side_by_side(jobs, nodes, bag_bytes)
    with progress_bar("train", "folds", len(jobs)) as bar:
        for _ in ending:
            bar.update()
