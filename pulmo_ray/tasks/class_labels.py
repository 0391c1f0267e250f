"""Read a column of classes."""

import re

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.spelling import fold_spelling, has_value, lacks_result, one_spelling
from pulmo_ray.base.tables import Table
from pulmo_ray.config.cohort import LabelOptions

_JOINT = re.compile(r"(?<=[^\W\d_])[-‐–_ ]+(?=[^\W\d_])")


def read_classes(table: Table, options: LabelOptions, notes: list[str], may_lack: bool) -> pd.DataFrame:
    """Return each row's `label`, or NaN. With `may_lack`, a class that --classes names need not be there."""
    assert options.target
    column = table.require(options.target)
    cells = table.cells[column]
    labels = _named_classes(cells, options, may_lack) if options.classes else _unambiguous(table, column)
    no_result = lacks_result(cells)
    if (rows := labels.isna() & no_result).any():
        notes.append(f"Left out {pluralize(rows.sum(), 'row')} without a result in {column}: {_tally(cells[rows])}.")
    if (rows := labels.isna() & ~no_result).any():
        notes.append(
            f"Left out {pluralize(rows.sum(), 'row')} whose label --classes does not name: {_tally(cells[rows])}."
        )
    return labels.to_frame("label")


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


def _named_classes(cells: pd.Series, options: LabelOptions, may_lack: bool) -> pd.Series:
    labels = pd.Series(None, cells.index, object)
    for text in options.classes:
        is_label = "=" not in text or fold_spelling(text) in set(cells.map(fold_spelling))
        name, _, members = ("", "", text) if is_label else text.partition("=")
        chosen = has_value(cells, members, f"--classes {text}", may_lack)
        if labels[chosen].notna().any():
            raise InputError(
                f"--classes {text}: '{cells[chosen & labels.notna()].iloc[0]}' is in another class already."
            )
        labels[chosen] = name.strip() or one_spelling(cells[chosen])
    return one_spelling(labels.dropna().astype(str)).reindex(cells.index)
