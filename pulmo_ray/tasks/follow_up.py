"""Read each row's time of follow-up, and whether it ended in an event. They are NaN where they are not known."""

import re

import pandas as pd

from pulmo_ray.base.dates import looks_like_dates, read_dates
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.spelling import fold_spelling, has_value, key_of, lacks_result
from pulmo_ray.base.tables import Table
from pulmo_ray.config.cohort import LabelOptions

_EVENT_NAMES = ("died", "dead", "death", "deceased", "event", "os_event", "event_observed", "vital_status")
_CENSORED_NAMES = ("censorship", "censored", "is_censored")
_OTHER_ENDPOINT = re.compile(r"(?<![a-z])(pf[si]|df[si]|rfs|dss|ttp)|progress|recur|relapse|disease", re.IGNORECASE)
# These say what happened, whatever the column is called.
_HAPPENED = {
    **dict.fromkeys(["dead", "died", "deceased", "1deceased", "event", "recurred", "progressed"], True),
    **dict.fromkeys(["alive", "living", "0living", "censored", "diseasefree"], False),
}
_FLAGS = {"1": True, "true": True, "yes": True, "y": True, "0": False, "false": False, "no": False, "n": False}


def read_survival(table: Table, options: LabelOptions, notes: list[str]) -> pd.DataFrame:
    assert options.time
    times = _days_from_start(table, options, notes) if options.start else _stated_times(table, options)
    time, event = times[0], _events(table, options, notes)
    if options.last_contact:
        if event is None:
            notes.append(
                f"Everyone with a {options.time} is taken to have had the event, and everyone else is censored."
            )
            event = time.notna().astype(float)
        table.refuse((event == 0) & time.notna(), table.require(options.time), "a time of death for someone censored")
        # A death without its time is unknown: censoring it at the last contact would flatter survival.
        time = time.where(event == 1, times[1])
    if event is None:
        raise InputError(
            f"{table.url}: say which column tells events from censoring: --event COLUMN if 1 means an event, or "
            "--censored COLUMN if 1 means censored."
        )
    if (event == 0).any() and time[event == 0].isna().all():
        raise InputError(f"{table.url}: no censored row has a {options.time}. Name their times with --last-contact.")
    for reason, rows in {"time": time.isna(), "event status": time.notna() & event.isna()}.items():
        if rows.any():
            notes.append(f"Left out {pluralize(rows.sum(), 'row')} without a known {reason}.")
    return pd.DataFrame({"time": time, "event": event})


def _end_columns(table: Table, options: LabelOptions) -> list[str]:
    return [table.require(name) for name in (options.time, options.last_contact) if name]


def _stated_times(table: Table, options: LabelOptions) -> list[pd.Series]:
    times = []
    for column in _end_columns(table, options):
        if looks_like_dates(table.cells[column]):
            raise InputError(f"{table.url}: {column} holds dates. Name the date that time runs from with --start.")
        values = table.numbers(column, optional=True)
        table.refuse(values < 0, column, "a time cannot be negative. Correct it, or leave its patient out with --where")
        times.append(pd.Series(values, table.cells.index))
    return times


def _days_from_start(table: Table, options: LabelOptions, notes: list[str]) -> list[pd.Series]:
    start, ends = table.require(options.start or ""), _end_columns(table, options)
    days = read_dates(table, [start, *ends])
    for end in ends:
        remedy = "Correct it, or leave its patient out with --where"
        table.refuse(days[end] < days[start], end, f"that is before its {start}. {remedy}")
    notes.append(f"Times are in days from {start}.")
    return [days[end] - days[start] for end in ends]


def _event_column(table: Table, time: str) -> str | None:
    """The one column that its name, or its words, show to be of events."""
    names = {key_of(name) for name in (*_EVENT_NAMES, *_CENSORED_NAMES)}
    found = []
    for column, cells in table.cells.items():
        words = {key_of(word) for word in cells[~lacks_result(cells)].unique()}
        if key_of(column) != key_of(time) and (key_of(column) in names or (words and words <= _HAPPENED.keys())):
            found.append(column)
    if len(found) > 1 or (found and _OTHER_ENDPOINT.search(time)):
        raise InputError(
            f"{table.url}: it is not clear that {format_list(found)} holds the events of {time}. Name their column "
            "with --event, or with --censored if 1 means censored."
        )
    return found[0] if found else None


def _events(table: Table, options: LabelOptions, notes: list[str]) -> pd.Series | None:
    """Read the events as 1, 0 or NaN. Return None if no column says."""
    given, one_is_event = options.event or options.censored, not options.censored
    if not given:
        if (given := _event_column(table, options.time or "")) is None:
            return None
        one_is_event = key_of(given) not in map(key_of, _CENSORED_NAMES)
        notes.append(f"Events are from {given}{'' if one_is_event else ', where 1 means censored'}.")
    name, _, value = (given, "", "") if table.find(given) else given.partition("=")
    cells = table.cells[column := table.require(name)]
    missing = lacks_result(cells)
    if value:
        return (has_value(cells, value, f"{table.url}, {column}") == one_is_event).astype(float).mask(missing)
    meaning = _HAPPENED | {text: flag == one_is_event for text, flag in _FLAGS.items()}
    events = cells.map(lambda cell: meaning.get(key_of(fold_spelling(cell)) if cell[:1] != "-" else "")).astype(float)
    table.refuse(events.isna() & ~missing, column, f"not 0 or 1. Name the value of an event: --event '{column}=VALUE'")
    return events.mask(missing)
