"""The stages of a training run, in order."""

import sys

from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.pipelines.train.plan import plan_run


def run(config: TrainConfig) -> Outcome:
    plan = plan_run(config)
    if plan.task.notes and sys.stderr.isatty():  # Seen now, a wrong choice of rows costs no training time.
        say(*plan.task.notes)
    # Bad input is refused before torch is imported.
    from pulmo_ray.pipelines.train.folds import fit_folds
    from pulmo_ray.pipelines.train.results import write_results

    return write_results(plan, fit_folds(plan, config), config)
