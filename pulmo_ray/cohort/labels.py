"""A clinical spreadsheet as rows of slides, patient and outcome."""

import pandas as pd

from pulmo_ray.base.errors import InputError, many
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, barcodes, doubts, find_column, patient_ids
from pulmo_ray.base.spelling import fold_spelling, is_missing, key_of
from pulmo_ray.base.tables import Table, read_table
from pulmo_ray.cohort.conditions import meets, parse_condition
from pulmo_ray.cohort.outcomes import read_classes, read_survival
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.options import IdOptions


def read_clinical(url: str, options: IdOptions, *expect: str | None) -> Table:
    table = read_table(url, [*SLIDE_COLUMNS, *PATIENT_COLUMNS, options.slide_col, options.patient_col, *expect])
    # TCGA's exports have more rows of header, the last of which holds codes.
    codes = [row for row, cells in table.cells.head(2).iterrows() if cells.str.startswith("CDE_ID:").any()]
    return table.rows(table.cells.index > codes[-1]) if codes else table


def read_labels(
    url: str, options: LabelOptions, *expect: str | None, may_lack_classes: bool = False
) -> tuple[Table, pd.DataFrame, list[str]]:
    """The rows that have an outcome, as in the table and as `slides`, `patient` and the outcome; and notes.

    `slides` is the cell that names them, or empty. The outcome is `label`, or `time` and `event`, or nothing.
    """
    conditions = [parse_condition(text) for text in options.where]
    named = [options.target, options.time, options.last_contact, *(column for column, _, _ in conditions)]
    named += [text.partition("=")[0] for text in (options.event, options.censored) if text]
    table = read_clinical(url, options, *named, *expect)
    notes = []
    for text, condition in zip(options.where, conditions, strict=True):
        keep = meets(table, *condition)
        if not keep.any():
            raise InputError(f"{url}: no row is left after --where {text}.")
        notes.append(f"--where {text} keeps {keep.sum():,} of {len(keep):,} rows.")
        table = table.rows(keep)

    outcome = (
        read_survival(table, options, notes) if options.time else read_classes(table, options, notes, may_lack_classes)
    )
    known = outcome.notna().all(axis=1)
    if not known.any():
        raise InputError(f"{url}: no row has a value of {options.target or options.time}.")
    if absent := int((~known).sum()):
        notes.append(f"Left out {many(absent, 'row')} without a {'known outcome' if options.time else 'label to use'}.")
    table = table.rows(known)
    column = None if options.slide_table else find_column(table, options.slide_col, SLIDE_COLUMNS)
    if column:
        has_slide = ~is_missing(table.cells[column])
        if not has_slide.all():
            notes.append(f"Left out {many((~has_slide).sum(), 'row that names', 'rows that name')} no slide.")
        table = table.rows(has_slide)
    slides = table.cells[column] if column else pd.Series("", table.cells.index)
    rows = pd.DataFrame({"slides": slides, "patient": patient_ids(table, options.patient_col, slides)}).join(outcome)
    notes += doubts(table, options.patient_col, rows["patient"])
    return table, _with_slide_table(rows, options) if options.slide_table else rows, notes


def _with_slide_table(rows: pd.DataFrame, options: LabelOptions) -> pd.DataFrame:
    assert options.slide_table
    table = read_clinical(options.slide_table, options)
    slides = table.texts(find_column(table, options.slide_col, SLIDE_COLUMNS) or table.require("slide_id"))
    patients = patient_ids(table, options.patient_col and table.find(options.patient_col), slides)
    joined = slides.groupby(patients.map(fold_spelling)).agg(";".join)
    return rows.assign(slides=rows["patient"].map(fold_spelling).map(joined).fillna(""))


def site_of(table: Table, patients: pd.Series, name: str | None = None) -> pd.Series | None:
    """Each row's value in the column `name`, or else its site: from a column, or from TCGA's barcodes."""
    is_site = name is None or key_of(name) == "site"
    column = table.find("site", "centre", "center", "hospital", "institution") if is_site else table.require(name or "")
    if column:
        return table.categories(column)
    codes = barcodes(patients)
    return codes.str[:7] if codes.notna().all() else None
