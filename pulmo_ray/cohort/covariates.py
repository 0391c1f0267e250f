"""A cohort's clinical columns, by sample, as numbers that a linear model takes."""

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.spelling import lacks_result
from pulmo_ray.cohort.cohort import Cohort
from pulmo_ray.cohort.labels import site_of
from pulmo_ray.config.cohort import LabelOptions

_MAX_LEVELS = 100


def _outcomes(cohort: Cohort, options: LabelOptions) -> set[str | None]:
    names = (options.target, options.time, options.event, options.censored, options.last_contact)
    return {cohort.table.find(name, name.partition("=")[0]) for name in names if name}


def read_covariates(cohort: Cohort, names: list[str], options: LabelOptions) -> pd.DataFrame:
    """A column that is mostly numbers must be so throughout. Any other is of categories."""
    table, columns = cohort.table.rows(cohort.table.cells.index.isin(cohort.samples["row"])), {}
    for column in dict.fromkeys(map(table.require, names)):
        if column in _outcomes(cohort, options):
            raise InputError(f"--covariates {column}: that is the outcome itself.")
        known = table.cells[column][~lacks_result(table.cells[column])]
        if known.str.fullmatch(r"[<>=≤≥ ]*[+\-−]?[\d.,]+\s?%?").mean() > 0.8:
            columns[column] = pd.Series(table.numbers(column, optional=True, bounds=True), table.cells.index)
        elif not 0 < (values := table.categories(column)).nunique() <= _MAX_LEVELS:
            raise InputError(
                f"--covariates {column}: it has {values.nunique():,} values; 1 to {_MAX_LEVELS} can be used."
            )
        else:
            columns[column] = values
    return pd.DataFrame(columns, table.cells.index).loc[cohort.samples["row"]].reset_index(drop=True)


def read_sites(cohort: Cohort, options: LabelOptions) -> pd.Series | None:
    """None unless there are several, and they are not what is predicted."""
    sites = site_of(cohort.table, cohort.samples.set_index("row")["patient_id"])
    if sites is None or sites.name in _outcomes(cohort, options):
        return None
    sites = sites.loc[cohort.samples["row"]].reset_index(drop=True)
    return sites if sites.nunique() > 1 else None


def design_matrix(covariates: pd.DataFrame, fitted: np.ndarray) -> np.ndarray:
    """Numbers are standardised on the rows `fitted`. A missing one is the mean, and has a column that says so."""
    parts = []
    for _, values in covariates.items():
        if values.dtype == float:
            known = values.iloc[fitted]
            parts += [((values - known.mean()) / (known.std() or 1)).fillna(0), values.isna()]
        else:
            parts.append(pd.get_dummies(values))
    return pd.concat(parts, axis=1).to_numpy(float)
