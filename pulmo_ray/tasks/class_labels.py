"""Read a column of classes."""

import math
import re
from collections.abc import Callable

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.measurements import Range, is_measured, parse_range, read_ranges
from pulmo_ray.base.spelling import fold_spelling, has_value, lacks_result, one_spelling
from pulmo_ray.base.tables import Table
from pulmo_ray.config.cohort import LabelOptions

_MOST_NUMERIC_CLASSES = 10
_JOINT = re.compile(r"(?<=[^\W\d_])[-‐–_ ]+(?=[^\W\d_])")


def read_classes(table: Table, options: LabelOptions, notes: list[str], may_lack: bool) -> pd.DataFrame:
    """Return each row's `label`, or NaN. With `may_lack`, a class that --classes names need not be there."""
    assert options.target
    column = table.require(options.target)
    cells = table.cells[column]
    labels = _named_classes(table, column, options, may_lack) if options.classes else _unambiguous(table, column)
    if not (options.classes or options.kind or options.order):
        _require_few_values(table, column, labels)
    no_result = lacks_result(cells)
    notes += without_result(cells[labels.isna() & no_result])
    if (rows := labels.isna() & ~no_result).any():
        notes.append(
            f"Left out {pluralize(rows.sum(), 'row')} whose label --classes does not name: {_tally(cells[rows])}."
        )
    return labels.to_frame("label")


def without_result(cells: pd.Series) -> list[str]:
    """Make the note on cells that are left out because they have no result."""
    if cells.empty:
        return []
    return [f"Left out {pluralize(len(cells), 'row')} without a result in {cells.name}: {_tally(cells)}."]


def _unambiguous(table: Table, column: str) -> pd.Series:
    """A hyphen between letters is mostly spelling, as in non-small cell; but it can be a sign, as in ER-PR+."""
    labels, seen = table.categories(column), dict[str, str]()
    for label in labels.dropna().unique():
        if (other := seen.setdefault(_JOINT.sub("", fold_spelling(label)), label)) != label:
            raise InputError(
                f"{table.url}: {column} has both '{other}' and '{label}', which may be one class. Spell them alike, "
                "or name each class with --classes."
            )
    return labels


def _tally(cells: pd.Series) -> str:
    counts = one_spelling(cells).value_counts()
    return format_list(f"{value or 'empty'} ({count:,})" for value, count in sorted(counts.items()))


def _named_classes(table: Table, column: str, options: LabelOptions, may_lack: bool) -> pd.Series:
    cells, labels = table.cells[column], pd.Series(None, table.cells.index, object)
    present = set(cells.map(fold_spelling))
    definitions = {text: _name_and_members(text, present) for text in options.classes}
    cut_offs = {text: _cut_offs(members) for text, (_, members) in definitions.items()}
    is_cut = any(name and not all(r.is_exact for r in cut_offs[text]) for text, (name, _) in definitions.items())
    is_cut = is_cut and is_measured(cells)
    rows = {
        text: has_value(cells, members, f"--classes {text}", may_lack or bool(is_cut and cut_offs[text]))
        for text, (_, members) in definitions.items()
    }
    if is_cut:
        rows = _with_values_within(rows, cut_offs, table, column)
    for text, chosen in rows.items():
        if labels[chosen].notna().any():
            raise InputError(
                f"--classes {text}: '{cells[chosen & labels.notna()].iloc[0]}' is in another class already."
            )
        if not chosen.any() and not may_lack:
            raise InputError(f"--classes {text}: no row has such a {column}. It has {_tally(cells)}.")
        labels[chosen] = definitions[text][0] or one_spelling(cells[chosen])
    return one_spelling(labels.dropna().astype(str)).reindex(cells.index)


def _name_and_members(text: str, present: set[str]) -> tuple[str, str]:
    """Split `low=<30`. The name is empty for labels that are kept as they are."""
    if "=" not in text or fold_spelling(text) in present:
        return "", text
    name, members = re.split(r"(?<![<>])=", text, maxsplit=1) if re.search(r"(?<![<>])=", text) else (text, text)
    return name.strip(), members.strip()


def _cut_offs(members: str) -> list[Range]:
    """List the ranges among a class's members. `>=1,<50` is one range, and `<1,>50` are two."""
    if (whole := parse_range(members)) and not whole.is_exact:
        return [] if members.endswith("+") else [whole]  # As in HER2's 1+, a plus is mostly a score's name.
    ranges = [found for text in members.split(",") if not text.endswith("+") and (found := parse_range(text))]
    if len(ranges) == 2:
        below, above = sorted(ranges, key=lambda found: found.low)
        if below.low == -math.inf and above.high == math.inf and below.meets(above):
            return [Range(above.low, below.high)]
    return ranges


def _with_values_within(
    named: dict[str, pd.Series], cut_offs: dict[str, list[Range]], table: Table, column: str
) -> dict[str, pd.Series]:
    """Add to the rows that each class names outright those whose value lies within it."""
    is_named = pd.concat(named, axis=1).any(axis=1)
    is_word = is_named & table.cells[column].map(parse_range).isna()
    values = read_ranges(table.rows(~is_word), column, in_percent=any("%" in text for text in named)).dropna()

    def rows_where(test: Callable[[Range, Range], bool], ranges: list[Range]) -> pd.Series:
        passed = values.map(lambda value: any(test(own, value) for own in ranges))
        return passed.reindex(is_named.index, fill_value=False).astype(bool)

    rows = {}
    for text, ranges in cut_offs.items():
        inside = rows_where(Range.holds, ranges)
        straddles = rows_where(Range.meets, ranges) & ~inside & ~is_named
        remedy = "Correct it, add it to a class after a comma, or leave it out with --where"
        table.refuse(straddles, column, f"that straddles a cut-off of --classes {text}. {remedy}")
        rows[text] = named[text] | inside
    return rows


def _require_few_values(table: Table, column: str, labels: pd.Series) -> None:
    if labels.nunique() > _MOST_NUMERIC_CLASSES and is_measured(table.cells[column]):
        raise InputError(
            f"{table.url}: {column} has {labels.nunique():,} different numbers, so it looks like a measurement. "
            "Predict it with --kind regression, or cut it with --classes 'low=<30' --classes 'high=>=30'. If each "
            "number is a class, give --kind classification."
        )
