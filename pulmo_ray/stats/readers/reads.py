"""The table of reads, checked and in one spelling."""

import re

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.spelling import fold_spelling, is_missing, key_of, one_spelling
from pulmo_ray.base.tables import Table, read_table

MAX_READS, MAX_STRATA = 500_000, 50
CONDITIONS = ("unassisted", "assisted")
READER_COLUMNS = ("reader", "reader_id", "pathologist", "rater")
CASE_COLUMNS = ("case", "case_id", "sample_id", "slide_id")
_SPELLINGS = {
    **dict.fromkeys(["unassisted", "unaided", "withoutai", "noai"], False),
    **dict.fromkeys(["assisted", "aided", "withai", "ai", "aiassisted"], True),
}
_PERIODS = {"1": 1, "2": 2, "first": 1, "second": 2}
_TEXTS, _NUMBERS = ("task", "period", "experience"), ("ai_probability", "seconds", "confidence")


def names_in(table: Table, column: str) -> pd.Series:
    table.refuse(is_missing(table.cells[column]), column, "every row needs a value")
    return one_spelling(table.cells[column])


def read_reads(url: str) -> tuple[pd.DataFrame, list[str]]:
    """One row a read, sorted, and notes. A case belongs to its task, so two tasks may both have a case 1.

    Columns: reader, case, assisted, diagnosis, truth, correct, and those of the optional ones that have values.
    """
    table = read_table(url, [*READER_COLUMNS, *CASE_COLUMNS, "condition", "diagnosis", "truth", *_TEXTS, *_NUMBERS])
    if len(table.cells) > MAX_READS:
        raise InputError(f"{url} has {len(table.cells):,} reads; the limit is {MAX_READS:,}.")
    reader, case = table.require(*READER_COLUMNS), table.require(*CASE_COLUMNS)
    condition, diagnosis, truth = (table.require(name) for name in ("condition", "diagnosis", "truth"))
    # "Unknown" from a reader is an answer, and a wrong one.
    given = table.cells[diagnosis]
    unread = (is_missing(given) & (given.str.casefold() != "unknown")) | is_missing(table.cells[truth])
    notes = [f"Left out {pluralize(unread.sum(), 'row')} without a diagnosis or a truth."] if unread.any() else []
    table = table.rows(~unread)

    assisted = table.cells[condition].map(key_of).map(_SPELLINGS)
    table.refuse(assisted.isna(), condition, "write assisted or unassisted")
    if assisted.nunique() < 2:
        raise InputError(f"{url} needs both assisted and unassisted reads, each with a diagnosis and a truth.")
    reads = pd.DataFrame({"reader": names_in(table, reader), "case": names_in(table, case)})
    reads["assisted"] = assisted.astype(bool)
    reads["diagnosis"], reads["truth"] = (table.cells[column].map(fold_spelling) for column in (diagnosis, truth))
    reads["correct"] = (reads["diagnosis"] == reads["truth"]).astype(float)
    optional = {name: table.find(name) for name in (*_TEXTS, *_NUMBERS, "ai_prediction")}
    present = {
        name: column for name, column in optional.items() if column and not is_missing(table.cells[column]).all()
    }
    for name, column in present.items():
        if name in _NUMBERS:
            reads[name] = table.numbers(column, optional=True)
        elif name == "period":
            periods = table.cells[column].map(
                lambda cell: _PERIODS.get(re.sub("^(period|p)", "", key_of(fold_spelling(cell))))
            )
            table.refuse(periods.isna(), column, "write 1 or 2")
            reads[name] = periods.astype(int)
        elif name == "ai_prediction":
            reads[name] = table.cells[column].map(fold_spelling).mask(is_missing(table.cells[column]))
        else:
            reads[name] = names_in(table, column)
            if reads[name].nunique() > MAX_STRATA:
                raise InputError(f"{url}: {column} has {reads[name].nunique()} values; the limit is {MAX_STRATA}.")
    if "seconds" in reads:
        table.refuse(reads["seconds"] <= 0, present["seconds"], "a time must be above 0. Leave unknown times empty")
    if "ai_probability" in reads:
        outside = (reads["ai_probability"] < 0) | (reads["ai_probability"] > 1)
        table.refuse(outside, present["ai_probability"], "a probability lies between 0 and 1")

    reads["case"] = reads.groupby(["task", "case"] if "task" in reads else "case").ngroup()
    repeated = reads.duplicated(["reader", "case", "assisted"])
    table.refuse(repeated, case, "this reader has read it already in this condition. Keep one read")
    sources = present | {"truth": truth}
    for name, owner in {
        "truth": "case",
        "ai_prediction": "case",
        "ai_probability": "case",
        "experience": "reader",
    }.items():
        if name in reads:  # What the model said is often written beside the assisted read alone.
            first = reads.groupby(owner)[name].transform("first")
            table.refuse(reads[name].notna() & (reads[name] != first), sources[name], f"it differs within one {owner}")
            reads[name] = first
    for name in (name for name in ("diagnosis", "ai_prediction") if name in reads):
        said, true = set(reads[name].dropna()), set(reads["truth"])
        if said - true and true - said:
            raise InputError(
                f"{url}: {name} has {format_list(sorted(said - true))} and never {format_list(sorted(true - said))}, "
                "which truth has. Use the same names in both."
            )
        if said - true:
            notes.append(f"Counted as wrong in {name}, being no case's truth: {format_list(sorted(said - true))}.")
    order = np.lexsort((reads["assisted"], reads["case"], reads["reader"].to_numpy(object)))
    return reads.iloc[order].reset_index(drop=True), notes
