"""Add clinical data to the outputs of a model of images."""

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import format_list
from pulmo_ray.base.records import Fusion
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.covariates import design_matrix, read_columns
from pulmo_ray.tasks.registry import AnyTask

# The column of a table of samples in which each has its covariates, by name.
COVARIATES = "covariates"


def fused(task: AnyTask, fusion: Fusion, outputs: np.ndarray, covariates: pd.DataFrame) -> np.ndarray:
    clinical = design_matrix(covariates, fusion.terms) @ np.reshape(fusion.weight, (-1, len(fusion.bias)))
    return task.as_outputs(fusion.image_weight * task.as_scores(outputs) + clinical + fusion.bias)


def columns_of(fusions: list[Fusion]) -> dict[str, bool]:
    """Name the columns that a fused model needs, each with whether it is of numbers."""
    return {term.column: not term.level for fusion in fusions for term in fusion.terms}


def with_covariates(samples: pd.DataFrame, table: Table, fusions: list[Fusion], notes: list[str]) -> pd.DataFrame:
    """Give new samples the covariates that a fused model needs, and note those that it cannot use."""
    is_number = columns_of(fusions)
    for column in is_number:
        table.require(column, remedy="The model adds it to the images.")
    covariates = read_columns(table, samples, dict(is_number))
    levels = {(term.column, fold_spelling(term.level)) for fusion in fusions for term in fusion.terms if term.level}
    for column, values in covariates.items():
        if values.isna().any():
            notes.append(f"No {column} is given for {format_list(samples['sample_id'][values.isna().to_numpy()], 3)}.")
        known = [] if is_number[str(column)] else values.dropna().unique()
        if new := [value for value in known if (column, fold_spelling(value)) not in levels]:
            notes.append(f"No training patient had the {column} {format_list(new)}, so that counts as missing.")
    return samples.assign(**{COVARIATES: covariates.to_dict("records")})


def covariates_of(samples: pd.DataFrame, fusions: list[Fusion]) -> pd.DataFrame:
    kinds = {column: float if numeric else object for column, numeric in columns_of(fusions).items()}
    return pd.DataFrame(list(samples.get(COVARIATES, [])), columns=list(kinds)).astype(kinds)
