"""`pulmo train`: store and labels -> folds -> fits -> predictions and a model."""

import sys
from functools import partial

from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.crossval.grid import configurations, single_point
from pulmo_ray.crossval.plan import COHORT_FILES, plan_data, require_same_task
from pulmo_ray.inference.stores import select_shards
from pulmo_ray.mil.card import delete_folds_from
from pulmo_ray.pipelines.runtime.executors import open_executor


def run(config: TrainConfig) -> Outcome:
    point = single_point(config)
    shards = select_shards(config.store, [config.encoder] if config.encoder else [])
    if len(shards) > 1:
        raise InputError(f"{config.store} has the features of {format_list(shards, 10)}. Choose one with --encoder.")
    data = plan_data(config, shards)
    [configuration] = configurations(data, [point], config)
    with output_folder(config.out, "train", [*COHORT_FILES, "history.csv"], state=["model", "progress"]) as output:
        require_same_task(data, config)
        if sys.stderr.isatty():  # Seen now, a wrong choice of rows costs no training time.
            say(*data.description, *data.notes)
        # Bad input is refused before torch is imported.
        from pulmo_ray.crossval.results import write_train_results
        from pulmo_ray.crossval.scheduler import Scheduler
        from pulmo_ray.crossval.trials import train_trials

        scheduler = Scheduler([configuration], partial(open_executor, config))
        fits = scheduler.checkpoints(train_trials(configuration, config.out))
        delete_folds_from(output.path("progress"), data.folds)
        return write_train_results(configuration, fits, config, output)
