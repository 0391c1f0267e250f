"""Score predictions, in all and by subgroup, and write the tables."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base.errors import InputError, pluralize
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.covariates import design_matrix, terms_of
from pulmo_ray.cohort.overlap import Roster, find_overlap
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.evaluation.alignment import aligned
from pulmo_ray.evaluation.characteristics import characteristics
from pulmo_ray.evaluation.metrics import cautions, lead_text, metrics_table
from pulmo_ray.evaluation.prediction_table import read_predictions
from pulmo_ray.evaluation.staging import stage_patients, staging_text
from pulmo_ray.evaluation.subgroups import Clinical, subgroups
from pulmo_ray.report.evaluation import Wording, evaluation_sections, method
from pulmo_ray.report.page import Section
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Mapper, Resampler
from pulmo_ray.stats.scores import ALL, stack_groups
from pulmo_ray.tasks.registry import AnyTask, task_of
from pulmo_ray.tasks.task import Tables

_WORST_CASES = 10
# Given the amount of work, it opens a `map` that shares blocks of resampling out.
OpenMapper = Callable[[float], AbstractContextManager[Mapper]]


@dataclass(frozen=True)
class Evaluation:
    """An evaluation's `tables` by name, and the parts of its page."""

    tables: Tables
    lead: list[str]
    notes: list[str]
    sections: list[Section]
    cautions: list[str]
    intervals: str


def table_files(task: AnyTask, config: EvaluateConfig) -> list[str]:
    """Name the tables that `evaluate_predictions` writes."""
    return [
        f"{name}.csv"
        for name in ["metrics", "characteristics", *task.table_names(config), *(["stages"] if config.stage else [])]
    ]


def figure_names(task: AnyTask, by: list[str]) -> list[str]:
    return [*task.figures, "subgroups"] if by else list(task.figures)


def evaluate_predictions(
    found: Predictions,
    config: EvaluateConfig,
    output: Output,
    open_mapper: OpenMapper,
    table: Table | None = None,
    time_label: str | None = None,
) -> Evaluation:
    """Score predictions. `table` is the file that they were read from, and `time_label` names their times."""
    clinical = Clinical.of(found, table, config)
    members, notes = subgroups(found, clinical, config) if clinical else ({}, [])
    columns = pd.DataFrame(index=range(len(found)))
    if clinical:
        columns = clinical.columns([*config.covariates, *config.by], len(found))
        if config.covariates:
            adjusting = clinical.columns(config.covariates, len(found))
            found = task_of(found).with_covariates(found, design_matrix(adjusting, terms_of(adjusting)))
    found, rule = task_of(found).as_evaluated(found, config, notes)
    task, reference = task_of(found), _reference(found, config, notes)
    groups = {ALL: found} | {name: found.rows(rows) for name, rows in members.items()}

    with open_mapper(sum(map(task.work_per_resample, groups.values())) * config.resamples) as share:
        is_percentile = config.intervals == "percentile"
        resampler = Resampler(config.resamples, seed=config.seed, percentile=is_percentile, map=share)
        metrics = stack_groups({name: metrics_table(group, resampler, found.folds) for name, group in groups.items()})
        tables = {"metrics": metrics} | task.tables(groups, reference, resampler, config)

    lead, frame = lead_text(found, metrics), found.frame()
    tables["characteristics"] = characteristics(frame["patient_id"], task.strata(frame), columns)
    if config.stage:
        tables["stages"] = stage_patients(found, config)
        lead += staging_text(tables["stages"])
    for name, scores in tables.items():
        output.write_csv(f"{name}.csv", scores)
    intervals = method(resampler, found.folds)
    wording = Wording(
        intervals, rule, task.positive, config.by, time_label, task.chance, task.main_metrics, config.covariates
    )
    sections = list(evaluation_sections(tables, wording, frame.iloc[task.worst_cases(found, _WORST_CASES)]))
    return Evaluation(tables, lead, notes, sections, cautions(found, metrics), intervals)


def _reference(found: Predictions, config: EvaluateConfig, notes: list[str]) -> Predictions | None:
    """Read the predictions on which thresholds are fixed, and refuse them if they are of the same patients."""
    if not config.thresholds_from:
        return None
    given = read_predictions(config.thresholds_from, config.patient_col)[0]
    other = aligned(found, given, (config.predictions, config.thresholds_from), paired=False)
    outputs_of = task_of(found).outputs_of
    # Two hospitals may both have a sample 001, but not with the same probabilities.
    ours, theirs = (set(zip(p.sample, map(bytes, outputs_of(p).round(6)), strict=True)) for p in (found, other))
    if 2 * len(ours & theirs) > len(set(found.sample) & set(other.sample)):
        raise InputError(
            f"{config.thresholds_from} holds {len(ours & theirs):,} of the samples that are evaluated, so its "
            "thresholds are not fixed beforehand. Give it other patients, or use --refit-youden."
        )
    shared = find_overlap(Roster.of(other.patient), found.patient)
    if shared.is_certain:
        raise InputError(
            f"{config.thresholds_from} has, of those who are evaluated, {shared.describe()}. So its thresholds are "
            "not fixed beforehand. Give it other patients, or use --refit-youden."
        )
    if shared.ids:
        notes.append(
            f"{pluralize(len(shared.ids), 'patient id is', 'patient ids are')} also in {config.thresholds_from}. They "
            "must be other people."
        )
    return other
