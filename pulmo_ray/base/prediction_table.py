"""Read a table of predictions, from any tool."""

import re

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, many, some
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, find_column, patient_ids, patient_notes
from pulmo_ray.base.predictions import MAX_CLASSES, MAX_FOLDS, MAX_ROWS, OVERALL, RISK_GROUPS, Classified, Survival
from pulmo_ray.base.spelling import fold_spelling, is_missing, lacks_result, one_spelling
from pulmo_ray.base.tables import Table, read_table

_LABEL_COLUMNS = ("label", "truth", "true_label", "y_true", "target")
_PROBABILITY = re.compile(r"prob[_ ]\s*(.+)", re.IGNORECASE | re.DOTALL)


def read_predictions(url: str, patient_col: str | None = None) -> tuple[Classified | Survival, Table, list[str]]:
    """The predictions, the table's rows in the same order, and notes on what was left out or is doubtful."""
    table = read_table(url, [*SLIDE_COLUMNS, *PATIENT_COLUMNS, *_LABEL_COLUMNS, "fold", "time", "event", "risk"])
    if len(table.cells) > MAX_ROWS:
        raise InputError(f"{url} has {len(table.cells):,} rows; the limit is {MAX_ROWS:,}.")
    columns = [column for column in table.cells if _PROBABILITY.fullmatch(column)]
    if not columns and not table.find("risk"):
        raise InputError(f"{url} has neither prob_<class> columns nor time, event and risk. Is it of predictions?")
    classes = _classes(url, columns) if columns else ()
    truths = [table.require(*_LABEL_COLUMNS)] if columns else [table.require("time"), table.require("event")]
    unknown = np.any([lacks_result(table.cells[column]) for column in truths], axis=0)
    if columns:  # A class may be called "unknown".
        unknown &= _codes(table.cells[truths[0]], classes) < 0
    if unknown.all():
        raise InputError(f"{url}: no row has its {' and '.join(truths)}.")
    notes = [f"Left out {many(unknown.sum(), 'row')} without {' or '.join(truths)}."] if unknown.any() else []
    table = table.rows(~unknown)

    id_column = table.find("sample_id", *SLIDE_COLUMNS) or find_column(table, patient_col, PATIENT_COLUMNS)
    id_column = id_column or table.require("sample_id")
    samples = table.texts(id_column)
    table.refuse(samples.duplicated(), id_column, "each sample may appear once. Give every row its own sample_id")
    ids = samples.to_numpy(object), patient_ids(table, patient_col, samples).to_numpy(object), _folds(table)
    found = _classified(table, ids, truths[0], columns, classes) if columns else _survival(table, ids, *truths)
    notes += patient_notes(table, patient_col, pd.Series(found.patient, dtype=str))
    spread = pd.Series(found.fold).groupby(found.cluster).nunique() > 1
    if spread.any():
        notes.append(
            f"{spread.sum():,} patients have samples in several folds. Their models saw them in training, so these "
            "scores are too high. Split by patient."
        )
    order = np.argsort(found.sample, kind="stable")
    return found.rows(order), Table(url, table.cells.iloc[order]), notes


def _classes(url: str, columns: list[str]) -> tuple[str, ...]:
    classes = tuple(_PROBABILITY.sub(r"\1", column) for column in columns)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{url} has {some(columns)}: one prob_<class> for each of 2 to {MAX_CLASSES} classes is needed."
        )
    keys = [fold_spelling(name) for name in (OVERALL, *classes)]
    for index, name in enumerate(classes, 1):
        if keys[index] in keys[:index]:
            raise InputError(f"{url}: the class '{name}' is there twice, or has the name of the mean. Rename it.")
    return classes


def _codes(cells: pd.Series, names: tuple[str, ...]) -> np.ndarray:
    """Each cell's position in `names`, however it is spelt, or -1."""
    known = {fold_spelling(name): index for index, name in enumerate(names)}
    return cells.map({value: known.get(fold_spelling(value), -1) for value in cells.unique()}).to_numpy(int)


def _folds(table: Table) -> np.ndarray:
    column = table.find("fold")
    if column is None or is_missing(table.cells[column]).all():
        return np.zeros(len(table.cells), int)
    table.refuse(is_missing(table.cells[column]), column, "other rows have a fold, so this one needs one")
    names, folds = np.unique(one_spelling(table.cells[column]).to_numpy(object), return_inverse=True)
    if len(names) > MAX_FOLDS:
        raise InputError(f"{table.url} has {len(names):,} folds; the limit is {MAX_FOLDS:,}.")
    return folds


def _classified(
    table: Table,
    ids: tuple[np.ndarray, np.ndarray, np.ndarray],
    label: str,
    columns: list[str],
    classes: tuple[str, ...],
) -> Classified:
    codes = _codes(table.cells[label], classes)
    table.refuse(codes < 0, label, f"an unknown label. The prob_ columns are for {some(classes, 10)}")
    probability = np.column_stack([table.numbers(column) for column in columns])
    for column, values in zip(columns, probability.T, strict=True):
        table.refuse((values < -1e-6) | (values > 1 + 1e-6), column, "a probability lies between 0 and 1")
    total = probability.sum(axis=1)
    if (off := np.flatnonzero(np.abs(total - 1) > 0.001 + 1e-9)).size:
        raise InputError(
            f"{table.url}, row {table.cells.index[off[0]]}: the probabilities sum to {total[off[0]]:.4g}, not to 1 "
            f"({len(off)} such rows). Give every class its column, with four decimals or more."
        )
    calls = _stated(table, "call", classes)
    return Classified(*ids, classes, codes, probability.clip(0, 1), _positive(table, classes), calls)


def _stated(table: Table, name: str, values: tuple[str, ...]) -> np.ndarray | None:
    """Each row's position in `values`, from an optional column. None if it is absent or empty."""
    if (column := table.find(name)) is None:
        return None
    codes = _codes(table.cells[column], values)
    if (codes < 0).all() and is_missing(table.cells[column]).all():
        return None
    table.refuse(codes < 0, column, f"write one of {some(values, 10)} in every row, or rename the column")
    return codes


def _positive(table: Table, classes: tuple[str, ...]) -> str | None:
    if (codes := _stated(table, "positive", classes)) is None:
        return None
    table.refuse(codes != codes[0], table.require("positive"), "every row must name the same positive class")
    return classes[codes[0]]


def _survival(table: Table, ids: tuple[np.ndarray, np.ndarray, np.ndarray], time: str, event: str) -> Survival:
    times = table.numbers(time)
    table.refuse(times < 0, time, "a time cannot be negative")
    codes = _codes(table.cells[event], ("0", "1", "false", "true", "no", "yes"))
    table.refuse(codes < 0, event, "write 1 for an event, and 0 for censored")
    calls = _stated(table, "call", RISK_GROUPS)
    risk = table.numbers(table.require("risk"))
    return Survival(*ids, times, codes % 2 == 1, risk, None if calls is None else calls == 1)
