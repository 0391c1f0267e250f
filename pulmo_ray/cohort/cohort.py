"""From a spreadsheet and a set of slides to samples and folds, with everything refused that would leak."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, many, some
from pulmo_ray.base.predictions import MAX_CLASSES, OVERALL, Classified, Predictions, Survival, class_order
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.given_splits import read_splits
from pulmo_ray.cohort.labels import read_labels, site_of
from pulmo_ray.cohort.overlap import Contents
from pulmo_ray.cohort.samples import Matched, conflicts, make_samples, match_slides, namesakes
from pulmo_ray.cohort.splits import make_splits, require_trainable, split_table
from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.train import TaskOptions


@dataclass(frozen=True)
class Cohort:
    """`classes` is empty for survival. `table` has the rows that the samples' `row` refers to."""

    samples: pd.DataFrame
    splits: pd.DataFrame
    classes: tuple[str, ...]
    unmatched: pd.DataFrame
    notes: list[str]
    table: Table


def read_samples(
    options: CohortOptions, contents: Contents, *expect: str | None, may_lack_classes: bool = False
) -> tuple[Table, pd.DataFrame, Matched]:
    """The label table, its samples, and how its rows were matched. `contents` has every slide that can be used."""
    assert options.labels
    labels = read_labels(options.labels, options, *expect, may_lack_classes=may_lack_classes)
    matched = match_slides(labels.rows, contents, options, options.labels)
    found = namesakes(labels.listed, matched.slides["slide"], contents) + conflicts(matched.slides, contents, options)
    if found:
        raise InputError(f"{options.labels}: {found[0]}")
    return labels.table, make_samples(matched.slides, options), replace(matched, notes=labels.notes + matched.notes)


def blank_predictions(samples: pd.DataFrame, classes: tuple[str, ...], positive: str | None) -> Predictions:
    """The samples' outcomes, as predictions that say nothing yet. Outcomes that the samples lack are zeros."""
    zeros = pd.Series(0, samples.index)
    ids = samples["sample_id"].to_numpy(object), samples["patient_id"].to_numpy(object), zeros.to_numpy()
    if not classes:
        time, event = samples.get("time", zeros), samples.get("event", zeros)
        return Survival(*ids, time.to_numpy(float), event.to_numpy() == 1, np.zeros(len(samples)))
    labels = samples["label"].map(classes.index) if "label" in samples else zeros
    return Classified(*ids, classes, labels.to_numpy(int), np.zeros((len(samples), len(classes))), positive)


def describe_outcome(samples: pd.DataFrame, options: CohortOptions, positive: str | None) -> list[str]:
    """Say what is predicted, and in whom."""
    patients = many(samples["patient_id"].nunique(), "patient")
    if "label" not in samples:
        events = int(samples["event"].sum())
        censored = len(samples) - events
        return [f"Survival, from {options.time}: {patients}, {events:,} with an event and {censored:,} censored."]
    counts = some((f"{name} {count:,}" for name, count in sorted(samples["label"].value_counts().items())), 20)
    lines = [f"Target {options.target}: {many(len(samples), 'sample')} of {patients}. Classes: {counts}."]
    if positive:
        lines.append(f"Positive class: {positive}.")
    return lines


def build_cohort(config: TaskOptions, contents: Contents, split_as: Cohort | None = None) -> Cohort:
    """Patients keep the roles that they have in `split_as`."""
    table, samples, matched = read_samples(config, contents, config.holdout_by)
    classes = _classes(samples, config) if config.target else ()
    notes = list(matched.notes)
    if split_as:
        roles = split_table(split_as.samples, split_as.splits).drop(columns="sample_id").drop_duplicates()
        splits = roles.merge(samples["patient_id"].rename_axis("sample").reset_index())
        splits = splits.sort_values(["fold", "sample"], ignore_index=True)[["sample", "fold", "role"]]
    elif config.splits:
        splits, remarks = read_splits(samples, config, config)
        notes += remarks
    elif config.holdout_by:
        sites = site_of(table, matched.slides.groupby("row")["patient"].first(), config.holdout_by)
        if sites is None:
            table.require(config.holdout_by)
        splits = make_splits(samples, config, _by_patient(matched.slides, sites, config))
    else:
        splits = make_splits(samples, config)
    require_trainable(samples, splits)
    return Cohort(samples, splits, classes, matched.unmatched, notes, table)


def _classes(samples: pd.DataFrame, config: TaskOptions) -> tuple[str, ...]:
    classes = tuple(sorted(set(samples["label"]), key=class_order))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{config.labels}: {config.target} has {len(classes)} classes among the matched slides ({some(classes)}), "
            f"and 2 to {MAX_CLASSES} are needed. Check --target."
        )
    if OVERALL in map(fold_spelling, classes):
        raise InputError(
            f"{config.labels}: '{OVERALL}' names the mean of the classes. Rename that class with --classes."
        )
    return classes


def _by_patient(slides: pd.DataFrame, sites: pd.Series, config: TaskOptions) -> pd.Series:
    values = slides["row"].map(sites).groupby(slides["patient"])
    if (unclear := values.nunique() != 1).any():
        raise InputError(
            f"{config.labels}: these patients have no {config.holdout_by}, or several: {some(unclear.index[unclear])}."
        )
    return values.first()
