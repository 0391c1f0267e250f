"""Which rows of a table meet a condition of --where."""

import operator
import re

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.spelling import fold_spelling, is_missing
from pulmo_ray.base.tables import Table

_CONDITION = re.compile(r"(.+?)\s*(!=|>=|<=|==?|>|<)\s*(.*)", re.DOTALL)
_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def parse_condition(text: str) -> tuple[str, str, str]:
    if not (match := _CONDITION.fullmatch(text.strip())):
        raise InputError(f"--where {text}: write COLUMN=VALUE, COLUMN!=VALUE or COLUMN>=NUMBER.")
    return match[1], match[2], match[3]


def has_value(cells: pd.Series, text: str, where: str, may_lack: bool = False) -> pd.Series:
    """Which cells have one of the values in `text`. A value with a comma of its own is tried whole."""
    keys = cells.map(fold_spelling)
    present = set(keys)
    wanted = [text] if fold_spelling(text) in present else text.split(",")
    for value in wanted:
        if fold_spelling(value) not in present and not may_lack:
            raise InputError(f"{where}: no row has '{value.strip()}'. {suggest(value, cells.unique())}")
    return keys.isin([fold_spelling(value) for value in wanted])


def meets(table: Table, name: str, relation: str, value: str) -> np.ndarray:
    """A row without a value meets no condition on it."""
    column, where = table.require(name), f"--where {name}{relation}{value}"
    if relation in _ORDERS:
        if np.isnan(bound := pd.to_numeric(value.removesuffix("%"), errors="coerce")):
            raise InputError(f"{where}: '{value}' is not a number.")
        if value.endswith("%") != table.cells[column].str.endswith("%").any():
            raise InputError(f"{where}: write the number with a % sign if, and only if, {column} has them.")
        return _ORDERS[relation](table.numbers(column, optional=True), bound / 100 if value.endswith("%") else bound)
    equal = has_value(table.cells[column], value, where)
    return (~equal & ~is_missing(table.cells[column]) if relation == "!=" else equal).to_numpy()
