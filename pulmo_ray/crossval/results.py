"""From the folds' fits to a run's files."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import format_list
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.records import Fusion
from pulmo_ray.cohort.overlap import patient_marks
from pulmo_ray.cohort.splits import split_table
from pulmo_ray.config.cohort import OUTCOME_OPTIONS
from pulmo_ray.config.train import TaskOptions, TrainConfig
from pulmo_ray.crossval.baselines import NAMES, Baselines, baseline_file
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.outputs import Outputs, decision_rules, out_of_fold
from pulmo_ray.crossval.plan import COHORT_FILES, CrossValidationData
from pulmo_ray.evaluation.metrics import lead_text, metrics_table
from pulmo_ray.mil.card import delete_model, find_card, write_folder
from pulmo_ray.mil.checkpoint import FoldCheckpoint
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, stack_groups

IMAGES_MODEL = "model_of_images"
_LABELLING = {*OUTCOME_OPTIONS, "sample_type", "bag", "patient_col", "slide_col"}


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


def _seen_in_fitting(configuration: Configuration) -> dict[str, Any]:
    """The card's record of the patients and slides that each fold was fitted on."""
    samples, splits = configuration.data.cohort.samples, configuration.data.cohort.splits
    fitted = splits[splits["role"] != "test"].groupby("sample")["fold"].agg(set)
    patients: dict[str, set[int]] = defaultdict(set)
    fingerprints: dict[str, set[int]] = defaultdict(set)
    for sample, folds in fitted.items():
        for slide in samples["slides"][sample]:
            for fingerprint in configuration.features.contents[slide]:
                fingerprints[fingerprint] |= folds
    salt = hashlib.sha256("".join(sorted(fingerprints)).encode()).hexdigest()[:16]
    for sample, folds in fitted.items():
        for mark in patient_marks(salt, samples["patient_id"][sample]):
            patients[mark] |= folds
    return {
        "salt": salt,
        "patients": {mark: sorted(patients[mark]) for mark in sorted(patients)},
        "fingerprints": {name: sorted(fingerprints[name]) for name in sorted(fingerprints)},
    }


def model_folders(config: TaskOptions) -> list[str]:
    return ["model", IMAGES_MODEL] if config.fuse else ["model"]


def write_ensemble(
    configuration: Configuration, fits: list[FoldCheckpoint], baselines: Baselines, config: TaskOptions
) -> list[str]:
    """Write model/, and return notes on it. Beside a fused model goes that of the images alone."""
    images = [fit.outputs for fit in fits]
    if not config.fuse:
        if (earlier := find_card(storage.join(config.out, "model"))) and earlier.fusions:
            delete_model(storage.join(config.out, IMAGES_MODEL))
        return _write_model("model", configuration, fits, images, [], config)
    _write_model(IMAGES_MODEL, configuration, fits, images, [], config)
    return _write_model("model", configuration, fits, baselines.combined(images), baselines.fusions(images), config)


def _write_model(
    folder: str,
    configuration: Configuration,
    fits: list[FoldCheckpoint],
    outputs: Sequence[Outputs],
    fusions: list[Fusion],
    config: TaskOptions,
) -> list[str]:
    data = configuration.data
    rule, fold_rules = decision_rules(data, outputs, config.ppv)
    write_folder(
        storage.join(config.out, folder),
        [fit.model_file() for fit in fits],
        **configuration.architecture.model_dump(),
        **rule.model_dump(),
        **_seen_in_fitting(configuration),
        fold_rules=fold_rules,
        fusions=fusions,
        recipe=configuration.features.recipe,
        encoder_folder=configuration.features.folder,
        labelling=config.model_dump(include=_LABELLING, exclude_defaults=True),
        ppv=config.ppv,
        cohort=config.cohort,
        transductive=configuration.features.transductive,
    )
    unmet = [name for name in data.task.classes if config.ppv and name not in rule.triage]
    return [
        f"The validation rows cannot show a PPV of {config.ppv:g} for {name}, so none is cleared." for name in unmet
    ]


def train_files(config: TrainConfig) -> list[str]:
    """Name every result that `train` may write."""
    baselines = ["baselines.csv", "comparisons.csv", *map(baseline_file, NAMES)] if config.covariates else []
    return [*COHORT_FILES, "history.csv", *baselines]


def write_train_results(
    configuration: Configuration, fits: list[FoldCheckpoint], baselines: Baselines, config: TrainConfig, output: Output
) -> Outcome:
    data, images, resampler = configuration.data, [fit.outputs for fit in fits], Resampler(seed=config.seed)
    tested = out_of_fold(data, baselines.combined(images) if config.fuse else images)
    metrics = stack_groups({ALL: metrics_table(tested, resampler, tested.folds)})
    notes = write_cohort(data, tested, output) + write_ensemble(configuration, fits, baselines, config)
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
