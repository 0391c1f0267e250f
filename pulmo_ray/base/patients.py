"""Whose sample each row of a table is. Splits and intervals both rest on this."""

import re

import pandas as pd

from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.same_patient import describe_groups, patient_groups, patient_key
from pulmo_ray.base.spelling import is_missing, key_of, one_spelling
from pulmo_ray.base.tables import Table

SLIDE_COLUMNS = ("slide_id", "slide", "slides", "wsi", "filename", "slide_name", "sample_id")
# In TCGA's exports, patient_id is only the barcode's last part.
PATIENT_COLUMNS = (
    *("bcr_patient_barcode", "patient_id", "patient", "patient_no", "patient_number", "mrn"),
    *("subject_id", "subject", "case_submitter_id", "case_id", "case"),
)
_PATIENT_NAME = re.compile(
    r"(anon|anonymi[sz]ed|pseudo|study|unique|original|orig|true|real)?"
    r"((patient|pat|pt|subject|subj|participant|person|donor|individual|case)"
    r"(id|uid|uuid|identifier|no|nr|num|number|code|key|barcode|name|hash|mrn|pseudonym)?"
    r"|pid|mrn|empi|pseudonym|(medicalrecord|hospital|nhs|chart)(no|nr|num|number))"
)
_BARCODE = r"(?i)(?:^|[/\\])(TCGA-[A-Z0-9]{2}-[A-Z0-9]{4})"


def find_column(table: Table, given: str | None, usual: tuple[str, ...]) -> str | None:
    """The column that the user named, which must exist, or else one with a usual name."""
    return table.require(given) if given else table.find(*usual)


def barcodes(ids: pd.Series) -> pd.Series:
    """The TCGA patient in each id, or NaN."""
    return ids.str.extract(_BARCODE, expand=False).str.upper()


def patient_column(table: Table, patient_col: str | None) -> str | None:
    """Find the column of patients. Unless the user named it, no other column may say that two of them are one."""
    column = find_column(table, patient_col, PATIENT_COLUMNS)
    if patient_col or column is None:
        return column
    for other in table.cells:
        if other != column and _PATIENT_NAME.fullmatch(key_of(other)) and _joins_patients(table, other, column):
            raise InputError(
                f"{table.url}: the patients may be in {column} or in {other}. Some rows with one {other} differ in "
                f"{column}, and would be split as different people. If they are one person, give --patient-col "
                f"'{other}'; if not, give --patient-col '{column}'."
            )
    return column


def _joins_patients(table: Table, other: str, column: str) -> bool:
    table = table.rows(~is_missing(table.cells[table.require(other)]) & ~is_missing(table.cells[column]))
    ours, theirs = (pd.Series(patient_groups(table.cells[name])) for name in (column, other))
    # A column of two values is a flag, such as case or control. A public id is the patient's, whatever else repeats.
    is_public = all(patient_key(name).archive for name in table.cells[column])
    return theirs.nunique() > 2 and not is_public and bool((ours.groupby(theirs).nunique() > 1).any())


def patient_ids(table: Table, patient_col: str | None, samples: pd.Series) -> pd.Series:
    """Each row's patient. A TCGA barcode in the sample's id or the patient's overrules the table."""
    column = patient_column(table, patient_col)
    known = barcodes(samples)
    if column is None:
        if known.isna().any():
            raise InputError(
                f"{table.url} has no patient column, and a patient's slides must stay together. Name the column with "
                "--patient-col. If every row is of another patient, name the column of slide or sample ids."
            )
        return known
    stated = one_spelling(table.cells[column])
    missing = is_missing(stated)
    known = known.fillna(barcodes(stated))
    table.refuse(missing & known.isna(), column, "every row needs its patient")
    if known.isna().all():
        return stated
    # A patient's other slides follow the one that has a barcode.
    return known.fillna(known.groupby(stated).transform("first")).fillna(stated)


def patient_notes(table: Table, patient_col: str | None, patients: pd.Series) -> list[str]:
    """Say where one patient may have been taken for two."""
    notes, column = [], find_column(table, patient_col, PATIENT_COLUMNS)
    if not patient_col and column and "case" in column.casefold() and barcodes(patients).isna().any():
        notes.append(
            f"Patients are from {column}. If one can have several cases, name another column with --patient-col."
        )
    if groups := describe_groups(patients):
        notes.append(
            "These ids may be of one patient, so they stay together in every split and resample: "
            f"{format_list(groups)}."
        )
    return notes
