"""Which rows of a table meet a condition of --where."""

import re

import numpy as np

from pulmo_ray.base.errors import InputError, pluralize
from pulmo_ray.base.measurements import parse_range, read_ranges
from pulmo_ray.base.spelling import has_value, lacks_result
from pulmo_ray.base.tables import Table

_CONDITION = re.compile(r"(.+?)\s*(!=|>=|<=|==?|>|<)\s*(.*)", re.DOTALL)
_ORDERS = (">", ">=", "<", "<=")


def parse_condition(text: str) -> tuple[str, str, str]:
    if not (match := _CONDITION.fullmatch(text.strip())):
        raise InputError(f"--where {text}: write COLUMN=VALUE, COLUMN!=VALUE or COLUMN>=NUMBER.")
    return match[1], match[2], match[3]


def meets(table: Table, name: str, relation: str, value: str) -> np.ndarray:
    """A row without a value meets no condition on it."""
    column, where = table.require(name), f"--where {name}{relation}{value}"
    if relation in _ORDERS:
        if (wanted := parse_range(relation + value)) is None:
            raise InputError(f"{where}: '{value}' is not a number.")
        if value.endswith("%") != table.cells[column].str.endswith("%").any():
            raise InputError(f"{where}: write the number with a % sign if, and only if, {column} has them.")
        ranges = read_ranges(table, column)
        inside = np.array([bool(found and wanted.holds(found)) for found in ranges], bool)
        touching = np.array([bool(found and wanted.meets(found)) for found in ranges], bool)
        table.refuse(touching & ~inside, column, f"that may or may not meet {where}. Correct it, or move the limit")
        return inside
    equal = has_value(table.cells[column], value, where)
    return (~equal & ~lacks_result(table.cells[column]) if relation == "!=" else equal).to_numpy()


def apply_conditions(table: Table, texts: list[str], notes: list[str]) -> Table:
    """Keep the rows that meet every condition, and add to `notes` how many each one leaves out."""
    kept = np.ones(len(table.cells), bool)
    for index, text in enumerate(texts):
        name, relation, value = parse_condition(text)
        # Equality is checked on the whole table, so that a value is not called absent for an earlier condition.
        is_met = np.zeros_like(kept)
        among = kept if relation in _ORDERS else np.ones_like(kept)
        is_met[among] = meets(table.rows(among), name, relation, value)
        if not (kept & is_met).any():
            together = " ".join(f"--where {earlier}" for earlier in texts[: index + 1])
            hint = " Every condition must hold; for either of two values, write COLUMN=A,B." if index else ""
            raise InputError(f"{table.url}: no row is left after {together}.{hint}")
        note = f"--where {text} keeps {(kept & is_met).sum():,} of {kept.sum():,} rows."
        if blank := int((kept & ~is_met & lacks_result(table.cells[table.require(name)])).sum()):
            note += f" Of those left out, {pluralize(blank, 'has', 'have')} no {name}."
        notes.append(note)
        kept &= is_met
    return table.rows(kept)
