"""A cohort's clinical columns, by sample, as numbers that a linear model takes."""

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.measurements import is_measured, read_measurements
from pulmo_ray.base.records import Term
from pulmo_ray.base.spelling import fold_spelling, lacks_result
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.cohort import Cohort
from pulmo_ray.cohort.labels import site_of
from pulmo_ray.config.cohort import LabelOptions

_MAX_LEVELS = 100


def _outcomes(table: Table, options: LabelOptions) -> set[str | None]:
    return {table.find(name) for name in options.outcome_columns}


def read_columns(table: Table, samples: pd.DataFrame, is_number: dict[str, bool | None]) -> pd.DataFrame:
    """Read columns of numbers or of categories, with a row for each sample. Where None, the cells tell which."""
    table, columns = table.rows(table.cells.index.isin(samples["row"])), {}
    for name, numeric in is_number.items():
        cells = table.cells[column := table.require(name)]
        if numeric is None:  # Groups such as 50-59 are categories.
            numeric = is_measured(cells) and cells[~lacks_result(cells)].str.contains(r"\d%? ?[-–] ?\d").mean() < 0.2
        columns[name] = read_measurements(table, column)[0] if numeric else table.categories(column).astype(object)
    return pd.DataFrame(columns, table.cells.index).loc[samples["row"]].reset_index(drop=True)


def read_covariates(cohort: Cohort, names: list[str], options: LabelOptions) -> pd.DataFrame:
    """A column that is mostly numbers must be so throughout. Any other is of categories."""
    columns = list(dict.fromkeys(map(cohort.table.require, names)))
    for column in _outcomes(cohort.table, options).intersection(columns):
        raise InputError(f"--covariates {column}: that is the outcome itself.")
    covariates = read_columns(cohort.table, cohort.samples, dict.fromkeys(columns))
    for column, values in covariates.items():
        if not (count := values.nunique()) or (values.dtype != float and count > _MAX_LEVELS):
            raise InputError(f"--covariates {column}: it has {count:,} values; 1 to {_MAX_LEVELS} can be used.")
    return covariates


def read_sites(cohort: Cohort, options: LabelOptions) -> pd.Series | None:
    """Return each sample's site; or None, unless there are several and they are not what is predicted."""
    sites = site_of(cohort.table, cohort.samples.set_index("row")["patient_id"])
    if sites is None or sites.name in _outcomes(cohort.table, options):
        return None
    sites = sites.loc[cohort.samples["row"]].reset_index(drop=True)
    return sites if sites.nunique() > 1 else None


def terms_of(covariates: pd.DataFrame) -> list[Term]:
    """Design a model of these rows. Numbers are standardised, and a missing one is the mean, with a term of its own."""
    terms = []
    for column, values in covariates.items():
        known = values.dropna()
        if values.dtype != float:
            terms += [Term(column=str(column), level=level) for level in sorted(set(known))]
        elif len(known):
            terms.append(Term(column=str(column), centre=known.mean(), gain=1 / (known.std(ddof=0) or 1)))
            terms.append(Term(column=str(column), level=""))
    return terms


def design_matrix(covariates: pd.DataFrame, terms: list[Term]) -> np.ndarray:
    """Return [samples, terms]."""
    design = np.zeros((len(covariates), len(terms)))
    keys = {name: own.map(fold_spelling, "ignore") for name, own in covariates.items() if own.dtype != float}
    for index, term in enumerate(terms):
        values = covariates[term.column]
        if term.level is None:
            design[:, index] = ((values - term.centre) * term.gain).fillna(0)
        else:
            design[:, index] = keys[term.column] == fold_spelling(term.level) if term.level else values.isna()
    return design
