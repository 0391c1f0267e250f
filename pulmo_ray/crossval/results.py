"""From the folds' fits to a run's files."""

import pandas as pd

from pulmo_ray.base.errors import format_list
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.cohort.splits import split_table
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.crossval.baselines import NAMES, Baselines, baseline_file
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.model_folder import ensemble_files, write_ensemble
from pulmo_ray.crossval.outputs import out_of_fold
from pulmo_ray.crossval.plan import COHORT_FILES, CrossValidationData
from pulmo_ray.evaluation.metrics import lead_text, metrics_table
from pulmo_ray.mil.checkpoint import FoldCheckpoint
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, stack_groups


def write_cohort(data: CrossValidationData, tested: Predictions, output: Output) -> list[str]:
    """Write the predictions and what they were made on, and return the notes."""
    notes = list(data.notes)
    if len(tested) < (data.cohort.splits["role"] == "test").sum():
        notes.append("The split tests some patients in several folds. Each one's first fold is scored.")
    output.write_csv("predictions.csv", tested.frame())
    output.write_csv("splits.csv", split_table(data.cohort.samples, data.cohort.splits))
    output.write_csv("unmatched.csv", data.cohort.unmatched)
    output.write("notes.txt", "".join(f"{line}\n" for line in data.description + notes).encode())
    return notes


def train_files(config: TrainConfig) -> list[str]:
    """Name every result that `train` may write."""
    baselines = ["baselines.csv", "comparisons.csv", *map(baseline_file, NAMES)] if config.covariates else []
    return [*COHORT_FILES, "history.csv", *ensemble_files(config), *baselines]


def write_train_results(
    configuration: Configuration, fits: list[FoldCheckpoint], baselines: Baselines, config: TrainConfig, output: Output
) -> Outcome:
    data, images, resampler = configuration.data, [fit.outputs for fit in fits], Resampler(seed=config.seed)
    tested = out_of_fold(data, baselines.combined(images) if config.fuse else images)
    metrics = stack_groups({ALL: metrics_table(tested, resampler, tested.folds)})
    notes = write_cohort(data, tested, output) + write_ensemble(configuration, fits, baselines, config, output)
    history = [{"fold": fold, **epoch._asdict()} for fold, fit in enumerate(fits) for epoch in fit.history]
    output.write_csv("metrics.csv", metrics)
    output.write_csv("history.csv", pd.DataFrame(history))

    headline, calls = lead_text(tested, metrics)
    inputs = f"{configuration.encoder}, with {format_list(config.covariates)}" if config.fuse else configuration.encoder
    lines, names = (
        [*data.description, f"{configuration.aggregator} on {inputs}: {headline}", calls],
        ["predictions", "metrics"],
    )
    if config.covariates:
        table, tests = baselines.write(baselines.predictions(images), resampler, output)
        output.write_csv("comparisons.csv", tests)
        lines += baselines.lead(table)
        names.append("baselines")
    if len(data.cohort.unmatched):
        names.append("unmatched")
    files = {name: output.path(f"{name}.csv") for name in names}
    return Outcome(summary(lines + notes, **files, model=output.path("model")), metrics)
