"""Whose sample each row of a table is. Splits and intervals both rest on this."""

import pandas as pd

from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.spelling import is_missing, one_spelling
from pulmo_ray.base.tables import Table

SLIDE_COLUMNS = ("slide_id", "slide", "slides", "wsi", "filename", "slide_name", "sample_id")
# In TCGA's exports, patient_id is only the barcode's last part.
PATIENT_COLUMNS = (
    *("bcr_patient_barcode", "patient_id", "patient", "patient_no", "patient_number", "mrn"),
    *("subject_id", "subject", "case_submitter_id", "case_id", "case"),
)
_BARCODE = r"(?i)(?:^|[/\\])(TCGA-[A-Z0-9]{2}-[A-Z0-9]{4})"


def find_column(table: Table, given: str | None, usual: tuple[str, ...]) -> str | None:
    """The column that the user named, which must exist, or else one with a usual name."""
    return table.require(given) if given else table.find(*usual)


def barcodes(ids: pd.Series) -> pd.Series:
    """The TCGA patient in each id, or NaN."""
    return ids.str.extract(_BARCODE, expand=False).str.upper()


def patient_ids(table: Table, patient_col: str | None, samples: pd.Series) -> pd.Series:
    """A TCGA barcode in the sample's id or the patient's overrules the table, where it is often the slide's."""
    column = find_column(table, patient_col, PATIENT_COLUMNS)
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


def doubts(table: Table, patient_col: str | None, patients: pd.Series) -> list[str]:
    """Ways in which one patient may have been taken for two."""
    notes, column = [], find_column(table, patient_col, PATIENT_COLUMNS)
    if not patient_col and column and "case" in column.casefold() and barcodes(patients).isna().any():
        notes.append(
            f"Patients are from {column}. If one can have several cases, name another column with --patient-col."
        )
    ids = patients.drop_duplicates()
    if len(alike := ids[ids.str.lstrip("0").duplicated(keep=False)]):
        notes.append(f"These are taken as different patients, though only leading zeros differ: {some(sorted(alike))}.")
    return notes
