"""From the folds' fits to a run's files."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.predictions import Classified, Predictions, concatenate, with_outputs
from pulmo_ray.base.records import DecisionRule
from pulmo_ray.cohort.overlap import patient_marks
from pulmo_ray.cohort.splits import split_table
from pulmo_ray.config.train import TaskOptions, TrainConfig
from pulmo_ray.mil.card import write_folder
from pulmo_ray.mil.progress import Progress
from pulmo_ray.pipelines.train.folds import design_of
from pulmo_ray.pipelines.train.plan import Plan, Task
from pulmo_ray.stats.decisions import decide, ensemble_rule, fit_fold_rule, fit_triage
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, calls_text, headline_text, metrics_table, stack_groups

_LABELLING = {"target", "classes", "time", "event", "censored", "last_contact", "sample_type", "bag"}
_LABELLING |= {"patient_col", "slide_col"}


# One fold's probabilities or risks, by role.
Outputs = Mapping[str, np.ndarray]


def _scored(task: Task, fold: int, role: str, outputs: Outputs) -> Predictions:
    rows = task.rows(fold, role)
    return with_outputs(replace(task.truth.rows(rows), fold=np.full(len(rows), fold)), outputs[role])


def _fold_rules(task: Task, outputs: Sequence[Outputs]) -> list[DecisionRule]:
    return [fit_fold_rule(_scored(task, fold, "val", own), own.get("train")) for fold, own in enumerate(outputs)]


def out_of_fold(task: Task, outputs: Sequence[Outputs]) -> Predictions:
    """The test rows, each with its own fold's outputs and calls. A patient who is tested in several keeps the first."""
    rules = _fold_rules(task, outputs)
    found = concatenate([decide(_scored(task, fold, "test", own), rules[fold]) for fold, own in enumerate(outputs)])
    found = found.rows(found.fold == pd.Series(found.fold).groupby(found.cluster).transform("min").to_numpy())
    return found.rows(np.argsort(found.sample, kind="stable"))


def write_cohort(task: Task, tested: Predictions, output: Output) -> list[str]:
    """Write the predictions and what they were made on, and return the notes."""
    notes = list(task.notes)
    if len(tested) < (task.cohort.splits["role"] == "test").sum():
        notes.append("The split tests some patients in several folds. Each one's first fold is scored.")
    output.write_csv("predictions.csv", tested.frame())
    output.write_csv("splits.csv", split_table(task.cohort.samples, task.cohort.splits))
    output.write_csv("unmatched.csv", task.cohort.unmatched)
    output.write("notes.txt", "".join(f"{line}\n" for line in task.description + notes).encode())
    return notes


def _seen_in_fitting(plan: Plan) -> dict[str, Any]:
    """The card's record of the patients and slides that each fold was fitted on."""
    samples, splits = plan.task.cohort.samples, plan.task.cohort.splits
    fitted = splits[splits["role"] != "test"].groupby("sample")["fold"].agg(set)
    patients: dict[str, set[int]] = defaultdict(set)
    fingerprints: dict[str, set[int]] = defaultdict(set)
    for sample, folds in fitted.items():
        for slide in samples["slides"][sample]:
            for fingerprint in plan.features.contents[slide]:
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
    task: Task, outputs: Sequence[Outputs], ppv: float | None
) -> tuple[DecisionRule, list[DecisionRule]]:
    """The ensemble's rule, and each fold's."""
    rules = _fold_rules(task, outputs)
    whole = ensemble_rule(rules)
    if not ppv:
        return whole, rules

    def with_triage(rule: DecisionRule, validation: Predictions) -> DecisionRule:
        assert isinstance(validation, Classified)
        return rule.model_copy(update={"triage": fit_triage(validation, ppv)})

    validation = [_scored(task, fold, "val", own) for fold, own in enumerate(outputs)]
    return with_triage(whole, concatenate(validation)), list(map(with_triage, rules, validation))


def write_ensemble(plan: Plan, fits: list[Progress], config: TaskOptions) -> list[str]:
    """Write model/, and return notes on it."""
    task = plan.task
    rule, fold_rules = _decision_rules(task, [fit.outputs for fit in fits], config.ppv)
    write_folder(
        storage.join(config.out, "model"),
        [fit.model_file() for fit in fits],
        **design_of(plan).model_dump(),
        **rule.model_dump(),
        **_seen_in_fitting(plan),
        fold_rules=fold_rules,
        classes=task.cohort.classes,
        positive=task.positive,
        recipe=plan.features.recipe,
        encoder_folder=plan.features.folder,
        labelling=config.model_dump(include=_LABELLING, exclude_defaults=True),
        ppv=config.ppv,
        cohort=config.cohort,
        transductive=plan.features.transductive,
    )
    unmet = [name for name in task.cohort.classes if config.ppv and name not in rule.triage]
    return [
        f"The validation rows cannot show a PPV of {config.ppv:g} for {name}, so none is cleared." for name in unmet
    ]


def write_results(plan: Plan, fits: list[Progress], config: TrainConfig, output: Output) -> Outcome:
    tested = out_of_fold(plan.task, [fit.outputs for fit in fits])
    metrics = stack_groups({ALL: metrics_table(tested, Resampler(seed=config.seed), tested.folds)})
    notes = write_cohort(plan.task, tested, output) + write_ensemble(plan, fits, config)
    history = [{"fold": fold, **epoch._asdict()} for fold, fit in enumerate(fits) for epoch in fit.history]
    output.write_csv("metrics.csv", metrics)
    output.write_csv("history.csv", pd.DataFrame(history))
    names = ["predictions", "metrics", *["unmatched"] * bool(len(plan.task.cohort.unmatched))]
    files = {name: output.path(f"{name}.csv") for name in names}
    lead = f"{plan.aggregator} on {plan.features.recipe.encoder}: {headline_text(metrics)}"
    lines = [*plan.task.description, lead, calls_text(tested), *notes]
    return Outcome(summary(lines, **files, model=output.path("model")), metrics)
