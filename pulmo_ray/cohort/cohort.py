"""From a spreadsheet and a set of slides to samples and folds, with everything refused that would leak."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pandas as pd

from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.predictions import MAX_CLASSES, OVERALL
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.given_splits import read_splits
from pulmo_ray.cohort.labels import read_labels, site_of
from pulmo_ray.cohort.samples import Matched, conflicts, make_samples, match_slides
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
    options: CohortOptions, fingerprints: Mapping[str, str], *expect: str | None, may_lack_classes: bool = False
) -> tuple[Table, pd.DataFrame, Matched]:
    """The label table, its samples, and how its rows were matched. `fingerprints` has every slide that can be used."""
    assert options.labels
    table, rows, notes = read_labels(options.labels, options, *expect, may_lack_classes=may_lack_classes)
    matched = match_slides(rows, fingerprints, options, options.labels)
    if found := conflicts(matched.slides, fingerprints, options):
        raise InputError(f"{options.labels}: {found[0]}")
    return table, make_samples(matched.slides, options), replace(matched, notes=notes + matched.notes)


def build_cohort(config: TaskOptions, fingerprints: Mapping[str, str], split_as: Cohort | None = None) -> Cohort:
    """Patients keep the roles that they have in `split_as`."""
    table, samples, matched = read_samples(config, fingerprints, config.holdout_by)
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
