"""The stages of a training run, in order."""

import sys

from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.pipelines.train.plan import COHORT_FILES, plan_run, require_same_task


def run(config: TrainConfig) -> Outcome:
    plan = plan_run(config)
    with output_folder(config.out, "train", [*COHORT_FILES, "history.csv"], state=["model", "progress"]) as output:
        require_same_task(plan.task, config)
        if sys.stderr.isatty():  # Seen now, a wrong choice of rows costs no training time.
            say(*plan.task.description, *plan.task.notes)
        # Bad input is refused before torch is imported.
        from pulmo_ray.pipelines.train.folds import fit_folds
        from pulmo_ray.pipelines.train.results import write_results

        return write_results(plan, fit_folds(plan, config), config, output)
