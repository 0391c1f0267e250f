"""From a spreadsheet and a set of slides to samples and folds, with everything refused that would leak."""

from dataclasses import dataclass, replace

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.given_splits import read_splits
from pulmo_ray.cohort.labels import read_labels, site_of
from pulmo_ray.cohort.overlap import Contents
from pulmo_ray.cohort.samples import Matched, conflicts, make_samples, match_slides, namesakes
from pulmo_ray.cohort.splits import make_splits, patient_roles, require_trainable
from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.tasks.registry import AnyTask, kind_of_options


@dataclass(frozen=True)
class Cohort:
    """A task's samples and folds. `table` has the rows that the samples' `row` refers to.

    The counts are of all the table's rows and all the slides, used or not.
    """

    samples: pd.DataFrame
    splits: pd.DataFrame
    task: AnyTask
    unmatched: pd.DataFrame
    notes: list[str]
    table: Table
    row_count: int
    slide_count: int

    @property
    def roles(self) -> pd.DataFrame:
        return patient_roles(self.samples, self.splits)


def read_samples(
    options: CohortOptions, contents: Contents, *expect: str | None, is_external: bool = False
) -> tuple[Table, pd.DataFrame, Matched]:
    """The label table, its samples, and how its rows were matched. `contents` has every slide that can be used."""
    assert options.labels
    labels = read_labels(options.labels, options, *expect, is_external=is_external)
    matched = match_slides(labels.rows, contents, options, options.labels)
    found = namesakes(labels.listed, matched.slides["slide"], contents) + conflicts(matched.slides, contents, options)
    if found:
        raise InputError(f"{options.labels}: {found[0]}")
    return (
        labels.table,
        make_samples(matched.slides, options),
        replace(matched, notes=labels.notes + matched.notes, row_count=labels.row_count),
    )


def build_cohort(config: TaskOptions, contents: Contents, roles: pd.DataFrame | None = None) -> Cohort:
    """Make a task's samples, and split them. Patients keep any `roles` that they are given."""
    table, samples, matched = read_samples(config, contents, config.holdout_by)
    kind = kind_of_options(config)
    assert kind
    task = kind.of_samples(samples, config)
    samples["stratum"] = task.strata(samples)
    notes = list(matched.notes)
    if roles is not None:
        splits = roles.merge(samples["patient_id"].rename_axis("sample").reset_index())
        splits = splits.sort_values(["fold", "sample"], ignore_index=True)[["sample", "fold", "role"]]
    elif config.splits:
        splits, remarks = read_splits(samples, config, config)
        notes += remarks
    else:
        splits = make_splits(samples, config, sites_to_hold_out(table, matched, config))
    require_trainable(task, samples, splits)
    return Cohort(samples, splits, task, matched.unmatched, notes, table, matched.row_count, len(contents))


def sites_to_hold_out(table: Table, matched: Matched, config: TaskOptions) -> pd.Series | None:
    """Return each patient's value of --holdout-by, if that is given."""
    if not config.holdout_by:
        return None
    slides = matched.slides
    sites = site_of(table, slides.groupby("row")["patient"].first(), config.holdout_by)
    if sites is None:
        table.require(config.holdout_by)
    values = slides["row"].map(sites).groupby(slides["patient"])
    if (unclear := values.nunique() != 1).any():
        raise InputError(
            f"{config.labels}: these patients have no {config.holdout_by}, or several: "
            f"{format_list(unclear.index[unclear])}."
        )
    return values.first()
