"""Read a table of predictions, from any tool."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, pluralize
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, find_column, patient_ids, patient_notes
from pulmo_ray.base.spelling import is_missing, one_spelling
from pulmo_ray.base.tables import Table, read_table
from pulmo_ray.stats.predictions import (
    BELOW,
    MAX_FOLDS,
    MAX_ROWS,
    Graded,
    Predictions,
)
from pulmo_ray.tasks.ordinal import ordered_names
from pulmo_ray.tasks.registry import PREDICTION_COLUMNS, kind_of_table


def read_predictions(
    url: str, patient_col: str | None = None, order: Sequence[str] = ()
) -> tuple[Predictions, Table, list[str]]:
    """Return the predictions, the table's rows in the same order, and notes on what was left out or is doubtful."""
    table = read_table(url, [*SLIDE_COLUMNS, *PATIENT_COLUMNS, *PREDICTION_COLUMNS, "fold"])
    if len(table.cells) > MAX_ROWS:
        raise InputError(f"{url} has {len(table.cells):,} rows; the limit is {MAX_ROWS:,}.")
    if order:
        cells = table.cells.drop(columns=table.find("order") or [])
        table = Table(url, cells.assign(order=BELOW.join(ordered_names(order))))
    kind, truths = kind_of_table(table)
    if order and not issubclass(kind.record, Graded):
        raise InputError(f"--order is for classes, and {url} is of {kind.kind}.")
    unknown = kind.lacks_truth(table, truths)
    if unknown.all():
        raise InputError(f"{url}: no row has its {' and '.join(truths)}.")
    notes = [f"Left out {pluralize(unknown.sum(), 'row')} without {' or '.join(truths)}."] if unknown.any() else []
    table = table.rows(~unknown)

    id_column = table.find("sample_id", *SLIDE_COLUMNS) or find_column(table, patient_col, PATIENT_COLUMNS)
    id_column = id_column or table.require("sample_id")
    samples = table.texts(id_column)
    table.refuse(samples.duplicated(), id_column, "each sample may appear once. Give every row its own sample_id")
    ids = samples.to_numpy(object), patient_ids(table, patient_col, samples).to_numpy(object), _folds(table)
    found = kind.read_predictions(table, ids, truths)
    notes += patient_notes(table, patient_col, pd.Series(found.patient, dtype=str))
    spread = pd.Series(found.fold).groupby(found.cluster).nunique() > 1
    if spread.any():
        notes.append(
            f"{pluralize(spread.sum(), 'patient has', 'patients have')} samples in several folds. Their models saw "
            "them in training, so these scores are too high. Split by patient."
        )
    by_sample = np.argsort(found.sample, kind="stable")
    return found.rows(by_sample), Table(url, table.cells.iloc[by_sample]), notes


def _folds(table: Table) -> np.ndarray:
    column = table.find("fold")
    if column is None or is_missing(table.cells[column]).all():
        return np.zeros(len(table.cells), int)
    table.refuse(is_missing(table.cells[column]), column, "other rows have a fold, so this one needs one")
    names, folds = np.unique(one_spelling(table.cells[column]).to_numpy(object), return_inverse=True)
    if len(names) > MAX_FOLDS:
        raise InputError(f"{table.url} has {len(names):,} folds; the limit is {MAX_FOLDS:,}.")
    return folds
