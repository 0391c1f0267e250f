"""From the folds' fits to a run's files."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.records import DecisionRule
from pulmo_ray.cohort.overlap import patient_marks
from pulmo_ray.cohort.splits import split_table
from pulmo_ray.config.train import TaskOptions, TrainConfig
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.plan import CrossValidationData
from pulmo_ray.evaluation.metrics import lead_text, metrics_table
from pulmo_ray.mil.card import write_folder
from pulmo_ray.mil.checkpoint import FoldCheckpoint
from pulmo_ray.stats.decisions import ensemble_rule
from pulmo_ray.stats.predictions import Predictions, concatenate
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, stack_groups

_LABELLING = {"target", "classes", "time", "event", "censored", "last_contact", "sample_type", "bag"}
_LABELLING |= {"patient_col", "slide_col"}


# One fold's probabilities or risks, by role.
Outputs = Mapping[str, np.ndarray]


def _scored(data: CrossValidationData, fold: int, role: str, outputs: Outputs) -> Predictions:
    rows = data.rows(fold, role)
    return data.task.with_outputs(replace(data.truth.rows(rows), fold=np.full(len(rows), fold)), outputs[role])


def _fold_rules(data: CrossValidationData, outputs: Sequence[Outputs]) -> list[DecisionRule]:
    return [data.task.fit_rule(_scored(data, fold, "val", own), own.get("train")) for fold, own in enumerate(outputs)]


def out_of_fold(data: CrossValidationData, outputs: Sequence[Outputs]) -> Predictions:
    """Gather the test rows, each with its own fold's outputs and calls.

    A patient who is tested in several folds keeps the first.
    """
    rules = _fold_rules(data, outputs)
    found = concatenate(
        [data.task.decide(_scored(data, fold, "test", own), rules[fold]) for fold, own in enumerate(outputs)]
    )
    found = found.rows(found.fold == pd.Series(found.fold).groupby(found.cluster).transform("min").to_numpy())
    return found.rows(np.argsort(found.sample, kind="stable"))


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


def _decision_rules(
    data: CrossValidationData, outputs: Sequence[Outputs], ppv: float | None
) -> tuple[DecisionRule, list[DecisionRule]]:
    """The ensemble's rule, and each fold's."""
    rules = _fold_rules(data, outputs)
    whole = ensemble_rule(rules)
    if not ppv:
        return whole, rules

    with_triage = partial(data.task.with_triage, ppv=ppv)
    validation = [_scored(data, fold, "val", own) for fold, own in enumerate(outputs)]
    return with_triage(whole, concatenate(validation)), list(map(with_triage, rules, validation))


def write_ensemble(configuration: Configuration, fits: list[FoldCheckpoint], config: TaskOptions) -> list[str]:
    """Write model/, and return notes on it."""
    data = configuration.data
    rule, fold_rules = _decision_rules(data, [fit.outputs for fit in fits], config.ppv)
    write_folder(
        storage.join(config.out, "model"),
        [fit.model_file() for fit in fits],
        **configuration.architecture.model_dump(),
        **rule.model_dump(),
        **_seen_in_fitting(configuration),
        fold_rules=fold_rules,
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


def write_train_results(
    configuration: Configuration, fits: list[FoldCheckpoint], config: TrainConfig, output: Output
) -> Outcome:
    tested = out_of_fold(configuration.data, [fit.outputs for fit in fits])
    metrics = stack_groups({ALL: metrics_table(tested, Resampler(seed=config.seed), tested.folds)})
    notes = write_cohort(configuration.data, tested, output) + write_ensemble(configuration, fits, config)
    history = [{"fold": fold, **epoch._asdict()} for fold, fit in enumerate(fits) for epoch in fit.history]
    output.write_csv("metrics.csv", metrics)
    output.write_csv("history.csv", pd.DataFrame(history))
    names = ["predictions", "metrics"]
    if len(configuration.data.cohort.unmatched):
        names.append("unmatched")
    files = {name: output.path(f"{name}.csv") for name in names}
    headline, calls = lead_text(tested, metrics)
    lines = [
        *configuration.data.description,
        f"{configuration.aggregator} on {configuration.encoder}: {headline}",
        calls,
        *notes,
    ]
    return Outcome(summary(lines, **files, model=output.path("model")), metrics)
