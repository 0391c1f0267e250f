"""From the folds' fits to a run's files."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from safetensors.torch import save

from pulmo_ray.base import storage
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.predictions import Classified, Predictions
from pulmo_ray.base.tables import write_csv
from pulmo_ray.cohort.splits import split_table
from pulmo_ray.config.train import TaskOptions, TrainConfig
from pulmo_ray.mil.card import hash_patient, table_marks, write_folder
from pulmo_ray.mil.fit import with_outputs
from pulmo_ray.mil.progress import Progress
from pulmo_ray.pipelines.train.folds import design_of
from pulmo_ray.pipelines.train.plan import Plan, Task
from pulmo_ray.stats.operating import midway_thresholds, triage
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, headline_text, score_table, stack_groups

_LABELLING = {"target", "classes", "time", "event", "censored", "last_contact", "sample_type", "bag"}
_LABELLING |= {"patient_col", "slide_col"}


def scored(task: Task, role: str, outputs: Sequence[np.ndarray]) -> Predictions:
    """The rows of one role, each with its own fold's outputs. A patient who is tested in several keeps the first."""
    rows = [task.rows(fold, role) for fold in range(task.folds)]
    found = replace(task.truth.rows(np.concatenate(rows)), fold=np.repeat(np.arange(task.folds), list(map(len, rows))))
    found = with_outputs(found, np.concatenate(outputs))
    if role == "test":
        found = found.rows(found.fold == pd.Series(found.fold).groupby(found.cluster).transform("min").to_numpy())
    return found.rows(np.argsort(found.sample, kind="stable"))


def write_cohort(task: Task, tested: Predictions, out: str) -> list[str]:
    """Write the predictions and what they were made on, and return the notes."""
    notes = list(task.notes)
    if len(tested) < (task.cohort.splits["role"] == "test").sum():
        notes.append("The split tests some patients in several folds. Each one's first fold is scored.")
    write_csv(storage.join(out, "predictions.csv"), tested.frame())
    write_csv(storage.join(out, "splits.csv"), split_table(task.cohort.samples, task.cohort.splits))
    write_csv(storage.join(out, "unmatched.csv"), task.cohort.unmatched)
    storage.write(storage.join(out, "notes.txt"), "".join(f"{note}\n" for note in notes).encode())
    return notes


def _outputs(fits: list[Progress], role: str) -> list[np.ndarray]:
    return [fit.part("outputs")[role].numpy() for fit in fits]


def write_ensemble(plan: Plan, fits: list[Progress], config: TaskOptions) -> list[str]:
    """Write model/, and return notes on it."""
    task, splits = plan.task, plan.task.cohort.splits
    patients, fingerprints = defaultdict(set), defaultdict(set)
    for sample, fold in splits.loc[splits["role"] != "test", ["sample", "fold"]].to_numpy().tolist():
        patients[task.truth.patient[sample]].add(fold)
        for info in plan.features.infos[sample]:
            fingerprints[info.fingerprint].add(fold)
    salt = hashlib.sha256("".join(sorted(fingerprints)).encode()).hexdigest()[:16]
    validation, cleared = scored(task, "val", _outputs(fits, "val")), {}
    if isinstance(validation, Classified):
        thresholds = {validation.classes[index]: value for index, value in midway_thresholds(validation).items()}
        if config.ppv:
            cleared = triage(validation, {"ppv": config.ppv}).set_index("class")["threshold"].dropna().to_dict()
    else:
        thresholds = {"risk": float(validation.frame()["risk"].median())}
    write_folder(
        storage.join(config.out, "model"),
        [save(fit.part("model")) for fit in fits],
        **design_of(plan).model_dump(),
        classes=task.cohort.classes,
        positive=task.positive,
        recipe=plan.features.recipe,
        encoder_folder=plan.features.folder,
        labelling=config.model_dump(include=_LABELLING, exclude_defaults=True),
        thresholds=thresholds,
        ppv=config.ppv,
        triage=cleared,
        cohort=config.cohort,
        table=table_marks(config.labels),
        transductive=plan.features.transductive,
        salt=salt,
        patients=dict(sorted((hash_patient(salt, name), sorted(folds)) for name, folds in patients.items())),
        fingerprints={name: sorted(fingerprints[name]) for name in sorted(fingerprints)},
    )
    unmet = [name for name in task.cohort.classes if config.ppv and name not in cleared]
    return [
        f"The validation rows cannot show a PPV of {config.ppv:g} for {name}, so none is cleared." for name in unmet
    ]


def write_results(plan: Plan, fits: list[Progress], config: TrainConfig) -> Outcome:
    tested = scored(plan.task, "test", _outputs(fits, "test"))
    notes = write_cohort(plan.task, tested, config.out) + write_ensemble(plan, fits, config)
    metrics = stack_groups({ALL: score_table(tested, Resampler(seed=config.seed), tested.folds)})
    history = [{"fold": fold, **epoch._asdict()} for fold, fit in enumerate(fits) for epoch in fit.history]
    write_csv(storage.join(config.out, "metrics.csv"), metrics)
    write_csv(storage.join(config.out, "history.csv"), pd.DataFrame(history))
    names = ["predictions", "metrics", *["unmatched"] * bool(len(plan.task.cohort.unmatched))]
    files = {name: storage.join(config.out, f"{name}.csv") for name in names}
    lead = f"{plan.aggregator} on {plan.features.recipe.encoder}: {headline_text(metrics)}"
    return Outcome(summary([lead, *notes], **files, model=storage.join(config.out, "model")), metrics)
