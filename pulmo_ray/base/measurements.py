"""Numbers as clinicians type them: `50 %`, `0,5`, `<1%`, `>89`, `90+`, `1-49%`. Each stands for a range of values."""

import math
import re
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.spelling import fold_spelling, lacks_result
from pulmo_ray.base.tables import WORKBOOK_SUFFIXES, Table

_NUMBER = r"([+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?) ?%?"
_BOUND = re.compile(rf"(<=|>=|<|>|=|) ?{_NUMBER}( ?\+|) ?%?")
_SPAN = re.compile(rf"{_NUMBER} ?(?:-|\.\.|to) ?{_NUMBER}")
_SIGNS = str.maketrans({"≤": "<=", "≥": ">=", "⩽": "<=", "⩾": ">=", "−": "-", "–": "-", "—": "-"})


@dataclass(frozen=True)
class Range:
    """The values from `low` to `high`. An end that is left out is stored as the next number within the range."""

    low: float
    high: float

    @property
    def is_exact(self) -> bool:
        return self.low == self.high

    def holds(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high

    def meets(self, other: "Range") -> bool:
        return self.low <= other.high and other.low <= self.high

    def times(self, factor: float) -> "Range":
        """Scale an exact value. Rounding keeps 0.07 at 7, where it would become 7.000000000000001."""
        return Range(value := round(self.low * factor, 10), value)


def parse_range(text: str) -> Range | None:
    """Return None for text that is no number, bound or span. A % sign changes nothing."""
    text = fold_spelling(text).translate(_SIGNS)
    if span := _SPAN.fullmatch(text.replace("..", " to ")):
        low, high = (float(end.replace(",", ".")) for end in span.groups())
        return Range(low, high) if low <= high else None
    if not (bound := _BOUND.fullmatch(text)) or not math.isfinite(value := float(bound[2].replace(",", "."))):
        return None
    ends = {
        "<": (-math.inf, math.nextafter(value, -math.inf)),
        "<=": (-math.inf, value),
        ">": (math.nextafter(value, math.inf), math.inf),
        ">=": (value, math.inf),
    }
    return Range(*ends.get(">=" if bound[3] else bound[1], (value, value)))


def is_measured(cells: pd.Series) -> bool:
    """Whether most of a column's results are numbers."""
    known = cells[~lacks_result(cells)]
    return bool(known.isin([value for value in known.unique() if parse_range(value)]).mean() > 0.8)


def read_ranges(table: Table, column: str, in_percent: bool = False) -> pd.Series:
    """Read each row's Range, or None where it has no result. Percentages are in points: `50%` and `50` are the same.

    With `in_percent`, the user has said that the column is of percentages.
    """
    cells = table.cells[column]
    known = ~lacks_result(cells)
    table.rows(known).require_plain_commas(column)
    ranges = {value: parse_range(value) for value in cells[known].unique()}
    table.refuse(cells.isin([value for value in ranges if not ranges[value]]), column, "a number is needed")
    bare = {value: found for value, found in ranges.items() if found and found.is_exact and "%" not in value}
    has_signs = bool(cells.str.contains("%", regex=False).any())
    sizes = [abs(found.low) for found in bare.values()]
    if (in_percent or has_signs) and 0 < max(sizes, default=0) <= 1 and not (has_signs and set(sizes) <= {0, 1}):
        # Excel stores a cell that shows 50% as 0.5, and leaves <1% as text.
        if has_signs and not table.url.lower().endswith(WORKBOOK_SUFFIXES):
            raise InputError(
                f"{table.url}: {column} has percentages beside plain numbers of at most 1, such as {max(bare)}, which "
                "may be fractions or percentages. Write them all with a % sign."
            )
        ranges |= {value: found.times(100) for value, found in bare.items()}
    return pd.Series([ranges.get(cell) for cell in cells], cells.index, object)


def read_measurements(table: Table, column: str) -> tuple[pd.Series, pd.Series]:
    """Read each row's value, or NaN, and say which are bounds. A bound, such as `>89`, is read as its number."""
    ranges = read_ranges(table, column)
    low = ranges.map(lambda found: found.low, na_action="ignore").astype(float)
    high = ranges.map(lambda found: found.high, na_action="ignore").astype(float)
    is_bound = (low == -math.inf) | (high == math.inf)
    table.refuse((low < high) & ~is_bound, column, "that is a range, and one number is needed")
    bounds = high.where(low == -math.inf, low)[is_bound].map(lambda end: round(float(f"{end:.14g}"), 300) + 0.0)
    return low.mask(is_bound, bounds), is_bound
