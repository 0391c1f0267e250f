"""`pulmo train`: store and labels -> folds -> fits -> predictions and a model."""

import sys
from functools import partial

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.crossval.baselines import Baselines
from pulmo_ray.crossval.grid import configurations, single_point
from pulmo_ray.crossval.plan import plan_data, require_same_task
from pulmo_ray.inference.stores import select_shards
from pulmo_ray.mil.card import delete_folds_from
from pulmo_ray.pipelines.runtime.executors import open_executor


def run(config: TrainConfig) -> Outcome:
    if config.panel:
        from pulmo_ray.pipelines.panel import run_panel

        single_point(config)
        return run_panel(config, [config.encoder] if config.encoder else [], train)
    return train(config)


def train(config: TrainConfig, roles: pd.DataFrame | None = None) -> Outcome:
    """Train on one target. Patients keep any `roles` that they are given."""
    point = single_point(config)
    shards = select_shards(config.store, [config.encoder] if config.encoder else [])
    if len(shards) > 1:
        raise InputError(f"{config.store} has the features of {format_list(shards, 10)}. Choose one with --encoder.")
    data = plan_data(config, shards, roles)
    [configuration], baselines = configurations(data, [point], config), Baselines.of(data, config)
    # Most bad input is refused before torch is imported.
    from pulmo_ray.crossval.model_folder import model_folders
    from pulmo_ray.crossval.results import train_files, write_train_results
    from pulmo_ray.crossval.scheduler import Scheduler
    from pulmo_ray.crossval.trials import train_trials

    with output_folder(config.out, "train", train_files(config), [*model_folders(config), "progress"]) as output:
        require_same_task(data, config)
        if sys.stderr.isatty():  # Seen now, a wrong choice of rows costs no training time.
            say(*data.description, *data.notes)
        scheduler = Scheduler([configuration], partial(open_executor, config))
        fits = scheduler.checkpoints(train_trials(configuration, config.out))
        delete_folds_from(output.path("progress"), data.folds)
        return write_train_results(configuration, fits, baselines, config, output)
