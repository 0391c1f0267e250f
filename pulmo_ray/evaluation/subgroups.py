"""The subgroups of a table of predictions, from its own columns or from a label table's."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, barcodes, find_column
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.covariates import read_columns
from pulmo_ray.cohort.labels import read_clinical
from pulmo_ray.cohort.samples import IdIndex
from pulmo_ray.config.options import IdOptions
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.stats.predictions import Predictions

MAX_GROUPS = 100


@dataclass(frozen=True)
class Clinical:
    """A table of clinical columns. `links` gives its rows for each sample, by the sample's position."""

    table: Table
    links: pd.Series
    remedy: str

    @classmethod
    def of(cls, found: Predictions, own: Table | None, config: EvaluateConfig) -> "Clinical | None":
        """Open --labels, or else take the predictions' `own` table. Return None if no column is asked for."""
        if not (names := [*config.by, *config.covariates]):
            if config.labels and not config.stage:
                raise InputError("--labels indexes subgroups. Name their column with --by.")
            return None
        if config.labels:
            table = read_clinical(config.labels, config, *names)
            return cls(table, link_rows(found, table, config), "")
        assert own
        return cls(own, pd.Series(own.cells.index), "Name the table that has it with --labels.")

    def columns(self, names: list[str], count: int) -> pd.DataFrame:
        """Read columns with a row for each of `count` samples. A sample of several rows takes its first."""
        first = self.links.groupby(level=0).first().astype(int)
        kinds = dict.fromkeys(self.table.require(name, remedy=self.remedy) for name in names)
        return read_columns(self.table, first.to_frame("row"), kinds).set_axis(first.index).reindex(range(count))


def subgroups(
    found: Predictions, clinical: Clinical, config: EvaluateConfig
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return each group's rows, and notes. A group has the name of its value, or COLUMN=VALUE if that is ambiguous."""
    table, links, notes = clinical.table, clinical.links, []
    groups: dict[str, np.ndarray] = {}
    for column in dict.fromkeys(table.require(name, remedy=clinical.remedy) for name in config.by):
        values = values_by_sample(found, table, links, column)
        if not 0 < values.nunique() <= MAX_GROUPS:
            raise InputError(f"{table.url}: {column} has {values.nunique():,} values; --by takes 1 to {MAX_GROUPS}.")
        if len(values) < len(found):
            notes.append(
                f"{pluralize(len(found) - len(values), 'sample has', 'samples have')} no {column}, and so no subgroup."
            )
        is_plain = len(config.by) == 1 and "all" not in map(fold_spelling, values.unique())
        groups |= {v if is_plain else f"{column}={v}": rows.index.to_numpy() for v, rows in values.groupby(values)}
    return groups, notes


def values_by_sample(found: Predictions, table: Table, links: pd.Series, column: str) -> pd.Series:
    """Read a column of categories for the samples that have a value, by their position."""
    by_sample = links.map(table.categories(column)).dropna().groupby(level=0)
    if (several := by_sample.nunique() > 1).any():
        names = format_list(found.sample[several.index[several]], 3)
        raise InputError(f"{table.url}: the rows of {names} disagree on {column}, so they fit no one subgroup.")
    return by_sample.first()


def link_rows(found: Predictions, table: Table, config: IdOptions) -> pd.Series:
    """The table's rows for each sample: those of its slides; or its patient's, if it or the table has no slide ids."""
    slide = find_column(table, config.slide_col, SLIDE_COLUMNS)
    patient = table.find(*filter(None, [config.patient_col]), *PATIENT_COLUMNS)
    if not slide and not patient:
        raise InputError(
            f"{table.url} has no column of slides or patients. Name one with --slide-col or --patient-col."
        )
    links: dict[int, list[int]] = {}
    for column, ids in [(slide, found.sample), (patient, found.patient)]:
        if column:
            cells = table.cells[column]
            names = cells.str.split(";").explode().str.strip() if column == slide else barcodes(cells).fillna(cells)
            owners: dict[str, list[int]] = {}
            for sample, name in enumerate(ids):
                for part in name.split(";") if column == slide else [name]:
                    owners.setdefault(part.strip(), []).append(sample)
            index, known = IdIndex(owners), set(links)
            for row, name in names.items():
                for sample in owners.get(index.find(name) or "", ()):
                    # A slide that the table leaves out may differ from the patient's others, as in its stain.
                    if sample not in known and (not known or found.sample[sample] == found.patient[sample]):
                        links.setdefault(sample, []).append(row)
    if not links:
        raise InputError(
            f"{table.url} matches none of the predictions, whose samples are {format_list(found.sample, 3)}."
        )
    return pd.Series(links).explode()
