"""A clinical spreadsheet as rows of slides, patient and outcome."""

import operator
import re

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, some, suggest
from pulmo_ray.base.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, barcodes, doubts, find_column, patient_ids
from pulmo_ray.base.tables import Table, fold_spelling, is_missing, key_of, one_spelling, read_table
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.options import IdOptions

_CONDITION = re.compile(r"(.+?)\s*(!=|>=|<=|==?|>|<)\s*(.*)", re.DOTALL)
_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_EVENT_NAMES = ("died", "dead", "death", "deceased", "event", "os_event", "event_observed", "vital_status")
_CENSORED_NAMES = ("censorship", "censored", "is_censored")
_OTHER_ENDPOINT = re.compile(r"(?<![a-z])(pf[si]|df[si]|rfs|dss|ttp)|progress|recur|relapse|disease", re.IGNORECASE)
# These say what happened, whatever the column is called.
_HAPPENED = {
    **dict.fromkeys(["dead", "died", "deceased", "1deceased", "event", "recurred", "progressed"], True),
    **dict.fromkeys(["alive", "living", "0living", "censored", "diseasefree"], False),
}
_FLAGS = {"1": True, "true": True, "yes": True, "y": True, "0": False, "false": False, "no": False, "n": False}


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
    conditions = [_parse_condition(text) for text in options.where]
    named = [options.target, options.time, options.last_contact, *(column for column, _, _ in conditions)]
    named += [text.partition("=")[0] for text in (options.event, options.censored) if text]
    table = read_clinical(url, options, *named, *expect)
    notes = []
    for text, condition in zip(options.where, conditions, strict=True):
        keep = _meets(table, *condition)
        if not keep.any():
            raise InputError(f"{url}: no row is left after --where {text}.")
        notes.append(f"--where {text} keeps {keep.sum():,} of {len(keep):,} rows.")
        table = table.rows(keep)

    outcome = _survival(table, options, notes) if options.time else _classes(table, options, notes, may_lack_classes)
    known = outcome.notna().all(axis=1)
    if not known.any():
        raise InputError(f"{url}: no row has a value of {options.target or options.time}.")
    if absent := int((~known).sum()):
        notes.append(f"Left out {absent:,} rows without a {'known outcome' if options.time else 'label to use'}.")
    table = table.rows(known)
    column = None if options.slide_table else find_column(table, options.slide_col, SLIDE_COLUMNS)
    if column:
        has_slide = ~is_missing(table.cells[column])
        if not has_slide.all():
            notes.append(f"Left out {(~has_slide).sum():,} rows that name no slide.")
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


def _parse_condition(text: str) -> tuple[str, str, str]:
    if not (match := _CONDITION.fullmatch(text.strip())):
        raise InputError(f"--where {text}: write COLUMN=VALUE, COLUMN!=VALUE or COLUMN>=NUMBER.")
    return match[1], match[2], match[3]


def _values(cells: pd.Series, text: str, where: str, may_lack: bool = False) -> pd.Series:
    """Which cells have one of the values in `text`. A value with a comma of its own is tried whole."""
    keys = cells.map(fold_spelling)
    present = set(keys)
    wanted = [text] if fold_spelling(text) in present else text.split(",")
    for value in wanted:
        if fold_spelling(value) not in present and not may_lack:
            raise InputError(f"{where}: no row has '{value.strip()}'. {suggest(value, cells.unique())}")
    return keys.isin([fold_spelling(value) for value in wanted])


def _meets(table: Table, name: str, relation: str, value: str) -> np.ndarray:
    """A row without a value meets no condition on it."""
    column, where = table.require(name), f"--where {name}{relation}{value}"
    if relation in _ORDERS:
        if np.isnan(bound := pd.to_numeric(value.removesuffix("%"), errors="coerce")):
            raise InputError(f"{where}: '{value}' is not a number.")
        if value.endswith("%") != table.cells[column].str.endswith("%").any():
            raise InputError(f"{where}: write the number with a % sign if, and only if, {column} has them.")
        return _ORDERS[relation](table.numbers(column, optional=True), bound / 100 if value.endswith("%") else bound)
    equal = _values(table.cells[column], value, where)
    return (~equal & ~is_missing(table.cells[column]) if relation == "!=" else equal).to_numpy()


def _classes(table: Table, options: LabelOptions, notes: list[str], may_lack: bool) -> pd.DataFrame:
    if not options.target:
        return pd.DataFrame(index=table.cells.index)
    column = table.require(options.target)
    if not options.classes:
        return table.categories(column).to_frame("label")
    cells = table.cells[column]
    labels = pd.Series(None, cells.index, object)
    for text in options.classes:
        is_label = "=" not in text or fold_spelling(text) in set(cells.map(fold_spelling))
        name, _, members = ("", "", text) if is_label else text.partition("=")
        chosen = _values(cells, members, f"--classes {text}", may_lack)
        if labels[chosen].notna().any():
            raise InputError(
                f"--classes {text}: '{cells[chosen & labels.notna()].iloc[0]}' is in another class already."
            )
        labels[chosen] = name.strip() or one_spelling(cells[chosen])
    if len(dropped := one_spelling(cells[labels.isna() & ~is_missing(cells)]).unique()):
        notes.append(f"--classes drops the labels {some(sorted(dropped))}.")
    return one_spelling(labels.dropna().astype(str)).reindex(cells.index).to_frame("label")


def _survival(table: Table, options: LabelOptions, notes: list[str]) -> pd.DataFrame:
    def times(name: str) -> pd.Series:
        values = table.numbers(column := table.require(name), optional=True)
        table.refuse(values < 0, column, "a time cannot be negative. Correct it, or leave its patient out with --where")
        return pd.Series(values, table.cells.index)

    assert options.time
    time, event = times(options.time), _events(table, options, notes)
    if options.last_contact:
        if event is None:
            notes.append(
                f"Everyone with a {options.time} is taken to have had the event, and everyone else is censored."
            )
            event = time.notna().astype(float)
        table.refuse((event == 0) & time.notna(), table.require(options.time), "a time of death for someone censored")
        # A death without its time is unknown: censoring it at the last contact would flatter survival.
        time = time.where(event == 1, times(options.last_contact))
    if event is None:
        raise InputError(
            f"{table.url}: say which column tells events from censoring: --event COLUMN if 1 means an event, or "
            "--censored COLUMN if 1 means censored."
        )
    if (event == 0).any() and time[event == 0].isna().all():
        raise InputError(f"{table.url}: no censored row has a {options.time}. Name their times with --last-contact.")
    return pd.DataFrame({"time": time, "event": event})


def _event_column(table: Table, time: str) -> str | None:
    """The one column that its name, or its words, show to be of events."""
    names = {key_of(name) for name in (*_EVENT_NAMES, *_CENSORED_NAMES)}
    found = []
    for column, cells in table.cells.items():
        words = {key_of(word) for word in cells[~is_missing(cells)].unique()}
        if key_of(column) != key_of(time) and (key_of(column) in names or (words and words <= _HAPPENED.keys())):
            found.append(column)
    if len(found) > 1 or (found and _OTHER_ENDPOINT.search(time)):
        raise InputError(
            f"{table.url}: it is not clear that {some(found)} holds the events of {time}. Name their column with "
            "--event, or with --censored if 1 means censored."
        )
    return found[0] if found else None


def _events(table: Table, options: LabelOptions, notes: list[str]) -> pd.Series | None:
    """1, 0 or NaN; None if no column says."""
    given, one_is_event = options.event or options.censored, not options.censored
    if not given:
        if (given := _event_column(table, options.time or "")) is None:
            return None
        one_is_event = key_of(given) not in map(key_of, _CENSORED_NAMES)
        notes.append(f"Events are from {given}{'' if one_is_event else ', where 1 means censored'}.")
    name, _, value = (given, "", "") if table.find(given) else given.partition("=")
    cells = table.cells[column := table.require(name)]
    missing = is_missing(cells)
    if value:
        return (_values(cells, value, f"{table.url}, {column}") == one_is_event).astype(float).mask(missing)
    meaning = _HAPPENED | {text: flag == one_is_event for text, flag in _FLAGS.items()}
    events = cells.map(lambda cell: meaning.get(key_of(fold_spelling(cell)) if cell[:1] != "-" else "")).astype(float)
    table.refuse(events.isna() & ~missing, column, f"not 0 or 1. Name the value of an event: --event '{column}=VALUE'")
    return events.mask(missing)


def site_of(table: Table, patients: pd.Series, name: str | None = None) -> pd.Series | None:
    """Each row's value in the column `name`, or else its site: from a column, or from TCGA's barcodes."""
    is_site = name is None or key_of(name) == "site"
    column = table.find("site", "centre", "center", "hospital", "institution") if is_site else table.require(name or "")
    if column:
        return table.categories(column)
    codes = barcodes(patients)
    return codes.str[:7] if codes.notna().all() else None
