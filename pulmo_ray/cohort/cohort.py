"""From a spreadsheet and a set of slides to samples and folds, with everything refused that would leak."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.predictions import MAX_CLASSES, OVERALL
from pulmo_ray.base.tables import Table, fold_spelling
from pulmo_ray.cohort.given_splits import read_splits
from pulmo_ray.cohort.labels import read_labels, site_of
from pulmo_ray.cohort.samples import conflicts, make_samples, match_slides
from pulmo_ray.cohort.splits import make_splits, require_trainable, split_table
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


def build_cohort(config: TaskOptions, fingerprints: Mapping[str, str], split_as: Cohort | None = None) -> Cohort:
    """`fingerprints` has every slide that can be used. Patients keep the roles that they have in `split_as`."""
    table, rows, notes = read_labels(config.labels, config, config.holdout_by)
    matched = match_slides(rows, fingerprints, config, config.labels)
    if found := conflicts(matched.slides, fingerprints, config):
        raise InputError(f"{config.labels}: {found[0]}")
    samples = make_samples(matched.slides, config)
    classes = _classes(samples, config) if config.target else ()
    notes += matched.notes
    if split_as:
        roles = split_table(split_as.samples, split_as.splits).drop(columns="sample_id").drop_duplicates()
        splits = roles.merge(samples["patient_id"].rename_axis("sample").reset_index())
        splits = splits.sort_values(["fold", "sample"], ignore_index=True)[["sample", "fold", "role"]]
    elif config.splits:
        splits, remarks = read_splits(samples, config, config)
        notes += remarks
    elif config.holdout_by:
        sites = site_of(table, rows["patient"], config.holdout_by)
        if sites is None:
            table.require(config.holdout_by)
        splits = make_splits(samples, config, _by_patient(matched.slides, sites, config))
    else:
        splits = make_splits(samples, config)
    require_trainable(samples, splits)
    return Cohort(samples, splits, classes, matched.unmatched, notes, table)


def _classes(samples: pd.DataFrame, config: TaskOptions) -> tuple[str, ...]:
    classes = tuple(
        sorted(set(samples["label"]), key=lambda name: (len(name) if name.isdigit() else 99, name.casefold()))
    )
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
