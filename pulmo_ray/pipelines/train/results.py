"""From the folds' fits to a run's files."""

import hashlib
from dataclasses import replace

import numpy as np
import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.predictions import Classified, Predictions
from pulmo_ray.base.tables import write_csv
from pulmo_ray.cohort.splits import split_table
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.mil.fit import with_outputs
from pulmo_ray.mil.model import Architecture, hash_patient, write_model
from pulmo_ray.mil.progress import Progress
from pulmo_ray.pipelines.train.plan import Plan
from pulmo_ray.stats.operating import youden_thresholds
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, headline_text, score_table, stack_groups


def _scored(plan: Plan, fits: list[Progress], role: str) -> Predictions:
    """The rows of one role, each scored by its own fold's model."""
    rows = [plan.rows(fold, role) for fold in range(plan.folds)]
    found = replace(plan.truth.rows(np.concatenate(rows)), fold=np.repeat(np.arange(plan.folds), list(map(len, rows))))
    found = with_outputs(found, np.concatenate([fit.part("outputs")[role].numpy() for fit in fits]))
    return found.rows(np.argsort(found.sample, kind="stable"))


def _thresholds(validation: Predictions) -> dict[str, float]:
    if isinstance(validation, Classified):
        return {validation.classes[index]: value for index, value in youden_thresholds(validation).items()}
    return {"risk": float(validation.frame()["risk"].median())}


def write_results(plan: Plan, design: Architecture, fits: list[Progress], config: TrainConfig) -> Outcome:
    tested, notes = _scored(plan, fits, "test"), list(plan.notes)
    is_first = tested.fold == pd.Series(tested.fold).groupby(tested.cluster).transform("min").to_numpy()
    if not is_first.all():
        notes.append("The split tests some patients in several folds. Each one's first fold is scored.")
        tested = tested.rows(is_first)
    metrics = stack_groups({ALL: score_table(tested, Resampler(seed=config.seed), tested.folds)})
    history = [{"fold": fold, **epoch._asdict()} for fold, fit in enumerate(fits) for epoch in fit.history]
    tables = {
        "predictions": tested.frame(),
        "metrics": metrics,
        "splits": split_table(plan.cohort.samples, plan.cohort.splits),
        "history": pd.DataFrame(history),
        "unmatched": plan.cohort.unmatched,
    }
    for name, table in tables.items():
        write_csv(storage.join(config.out, f"{name}.csv"), table)

    storage.write(storage.join(config.out, "notes.txt"), "".join(f"{note}\n" for note in notes).encode())

    splits = plan.cohort.splits
    seen = plan.cohort.samples.loc[splits.loc[splits["role"] != "test", "sample"].unique()]
    fingerprints = sorted({plan.infos[slide].fingerprint for slides in seen["slides"] for slide in slides})
    salt = hashlib.sha256("".join(fingerprints).encode()).hexdigest()[:16]
    write_model(
        folder := storage.join(config.out, "model"),
        [fit.part("model") for fit in fits],
        **design.model_dump(),
        target=config.target or config.time,
        classes=plan.cohort.classes,
        positive=plan.positive,
        bag="patient" if config.time else config.bag,
        recipe=plan.recipe,
        thresholds=_thresholds(_scored(plan, fits, "val")),
        salt=salt,
        patients=sorted({hash_patient(salt, patient) for patient in seen["patient_id"]}),
        fingerprints=fingerprints,
    )
    files = [f"{name.capitalize() + ':':13}{storage.join(config.out, name)}.csv" for name in ("predictions", "metrics")]
    files += [f"Unmatched:   {storage.join(config.out, 'unmatched.csv')}"] * bool(len(plan.cohort.unmatched))
    lead = f"{design.aggregator} on {plan.recipe.encoder}: {headline_text(metrics)}"
    return Outcome("\n".join([lead, *notes, *files, f"Model:       {folder}"]), metrics)
