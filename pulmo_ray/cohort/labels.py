"""A clinical spreadsheet as rows of slides, patient and outcome."""

import re
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.names import slide_id_of
from pulmo_ray.base.patients import (
    PATIENT_COLUMNS,
    SLIDE_COLUMNS,
    barcodes,
    find_column,
    patient_column,
    patient_ids,
    patient_notes,
)
from pulmo_ray.base.same_patient import patient_key
from pulmo_ray.base.spelling import fold_spelling, is_missing, key_of
from pulmo_ray.base.tables import Table, read_table
from pulmo_ray.cohort.conditions import apply_conditions, parse_condition
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.options import IdOptions
from pulmo_ray.tasks.registry import kind_of_options


def read_clinical(url: str, options: IdOptions, *expect: str | None) -> Table:
    table = read_table(url, [*SLIDE_COLUMNS, *PATIENT_COLUMNS, options.slide_col, options.patient_col, *expect])
    # TCGA's exports have more rows of header, the last of which holds codes.
    codes = [row for row, cells in table.cells.head(2).iterrows() if cells.str.startswith("CDE_ID:").any()]
    return table.rows(table.cells.index > codes[-1]) if codes else table


@dataclass(frozen=True)
class Labels:
    """A label table as it was understood.

    Attributes:
        table: The rows that are used.
        rows: The same rows, as `slides` (the cell that names them, or empty), `patient` and the task's columns.
        listed: The `slides` and `patient` of every row that names slides, used or not.
        notes: The rows that were left out, for each reason, and what was assumed.
        row_count: The rows in the file.
    """

    table: Table
    rows: pd.DataFrame
    listed: pd.DataFrame
    notes: list[str]
    row_count: int


def read_labels(url: str, options: LabelOptions, *expect: str | None, is_external: bool = False) -> Labels:
    conditions = [parse_condition(text) for text in options.where]
    named = [*options.outcome_columns, *(column for column, _, _ in conditions)]
    whole = read_clinical(url, options, *named, *expect)
    notes: list[str] = []
    table = apply_conditions(whole, options.where, notes)

    kind = kind_of_options(options)
    outcome = kind.read_outcomes(table, options, notes, is_external) if kind else pd.DataFrame(index=table.cells.index)
    known = outcome.notna().all(axis=1)
    if not known.any():
        raise InputError(f"{url}: no row has a value of {options.outcome}.")
    table = table.rows(known)
    column = None if options.slide_table else find_column(table, options.slide_col, SLIDE_COLUMNS)
    if column:
        has_slide = ~is_missing(table.cells[column])
        if not has_slide.all():
            notes.append(f"Left out {pluralize((~has_slide).sum(), 'row that names', 'rows that name')} no slide.")
        table = table.rows(has_slide)
    rows = _slides_and_patients(table, column, options)
    listed = _listed(whole, column, options)
    if not options.patient_col and not options.slide_table:
        rows = _with_owners_of_slides(rows, listed, table)
    notes += patient_notes(table, options.patient_col, rows["patient"])
    if options.slide_table:
        listed = _read_slide_table(options)
        joined = listed["slides"].groupby(listed["patient"].map(fold_spelling)).agg(";".join)
        rows["slides"] = rows["patient"].map(fold_spelling).map(joined).fillna("")
    return Labels(table, rows.join(outcome), listed, notes, len(whole.cells))


def _slides_and_patients(table: Table, slide_column: str | None, options: LabelOptions) -> pd.DataFrame:
    slides = table.cells[slide_column] if slide_column else pd.Series("", table.cells.index)
    return pd.DataFrame({"slides": slides, "patient": patient_ids(table, options.patient_col, slides)})


def _listed(table: Table, slide_column: str | None, options: LabelOptions) -> pd.DataFrame:
    """Rows that are not used may lack their patient."""
    if (column := patient_column(table, options.patient_col) or slide_column) is not None:
        table = table.rows(~is_missing(table.cells[column]))
    return _slides_and_patients(table, slide_column, options.model_copy(update={"patient_col": column}))


def _with_owners_of_slides(rows: pd.DataFrame, listed: pd.DataFrame, table: Table) -> pd.DataFrame:
    """Find the patients of a table whose patient column only repeats the names of slides.

    CAMELYON17 has a row `patient_000.zip`, and below it `patient_000_node_0.tif`. Without such a row, slides that
    begin alike may or may not be one patient's, and the user must say which.
    """
    names = rows["patient"].map(slide_id_of)
    is_slide = (rows["slides"] == "") | (rows["slides"].map(slide_id_of).str.casefold() == names.str.casefold())
    if not is_slide.all():
        return rows
    listed_as = {patient_key(name).name: slide_id_of(name).removesuffix(".zip") for name in listed["patient"]}

    def owner(name: str) -> str:
        stems = [name[: cut.start()] for cut in re.finditer(r"[\W_]+", name)]
        return next((listed_as[key] for stem in stems if (key := patient_key(stem).name) in listed_as), name)

    owners = names.map(owner)
    if (owners != names).any():
        slides = rows["slides"].mask(rows["slides"] == "", rows["patient"])
        return pd.DataFrame({"slides": slides, "patient": owners.str.removesuffix(".zip")})
    distinct = names[[not patient_key(name).archive for name in names]].drop_duplicates()
    stems = distinct.str.extract(r"^(.*?\d+)(?:[\W_].*|[A-Za-z]\d*)$", expand=False).dropna()
    if stems.duplicated().any() and stems.nunique() > 2:
        column, alike = patient_column(table, None), distinct[stems.index[stems == stems[stems.duplicated()].iloc[0]]]
        raise InputError(
            f"{table.url}: {column} has the names of slides, and some begin alike: {format_list(alike, 3)}. If those "
            "are one patient's, add a column of patients. If every slide is of another patient, give --patient-col "
            f"'{column}'."
        )
    return rows


def _read_slide_table(options: LabelOptions) -> pd.DataFrame:
    assert options.slide_table
    table = read_clinical(options.slide_table, options)
    slides = table.texts(find_column(table, options.slide_col, SLIDE_COLUMNS) or table.require("slide_id"))
    patients = patient_ids(table, options.patient_col and table.find(options.patient_col), slides)
    return pd.DataFrame({"slides": slides, "patient": patients})


def site_of(table: Table, patients: pd.Series, name: str | None = None) -> pd.Series | None:
    """Each row's value in the column `name`, or else its site: from a column, or from TCGA's barcodes."""
    is_site = name is None or key_of(name) == "site"
    column = table.find("site", "centre", "center", "hospital", "institution") if is_site else table.require(name or "")
    if column:
        return table.categories(column)
    codes = barcodes(patients)
    return codes.str[:7] if codes.notna().all() else None
