"""Dates as people type them, and as Excel stores them."""

import re
from datetime import date, datetime, timedelta

import pandas as pd
from dateutil import parser

from pulmo_ray.base.spelling import lacks_result
from pulmo_ray.base.tables import Table

_CLOCK = r"(?:[ T]+\d{1,2}:\d\d.*)?"
_YEAR_LAST = re.compile(rf"(\d\d?) ?[./-] ?(\d\d?) ?[./-] ?(\d{{4}}|\d\d)\.?{_CLOCK}")
_EXCEL_DAY, _EXCEL_START = re.compile(r"(\d{5})(?:[.,]\d+)?"), date(1899, 12, 30)
# Outside these years a date is a placeholder, such as 1900-01-01 or 9999-12-31.
_YEARS = range(1901, 2200)
_REMEDY = "Write the dates as 2020-03-31"


def _parse(text: str, day_first: bool) -> date | None:
    """Return None for text that is not a whole, real date."""
    if serial := _EXCEL_DAY.fullmatch(text):
        return _EXCEL_START + timedelta(int(serial[1]))
    if parts := _YEAR_LAST.fullmatch(text):
        day, month = parts.group(1, 2) if day_first else parts.group(2, 1)
        pattern = "%d %m %Y" if len(parts[3]) == 4 else "%d %m %y"
        found = pd.to_datetime(f"{day} {month} {parts[3]}", format=pattern, errors="coerce")
        return None if pd.isna(found) else found.date()
    if re.fullmatch(r"\d{1,7}", text):
        return None
    try:  # The parser fills a missing day or month from its default, so two defaults tell whether there is one.
        defaults = datetime(2000, 1, 1), datetime(2004, 3, 3)
        first, second = (parser.parse(text, default=default, ignoretz=True).date() for default in defaults)
    except (ValueError, OverflowError):
        return None
    return first if first == second else None


def looks_like_dates(cells: pd.Series) -> bool:
    """Whether a column's first value is a date that is not also a number."""
    known = cells[~lacks_result(cells)]
    if known.empty or re.fullmatch(r"[\d]*[.,]?\d*", first := known.iloc[0]):
        return False
    return bool(_parse(first, True) or _parse(first, False))


def read_dates(table: Table, columns: list[str]) -> dict[str, pd.Series]:
    """Read columns of dates as numbers of days, with NaN where they are missing.

    Whether the day or the month comes first is told by a date such as 25/03/2020: in that column, or else in another.
    """
    readings, orders = {}, {}
    for column in columns:
        cells = table.cells[column]
        texts = cells[~lacks_result(cells)].unique()
        readings[column] = both = {first: {text: _parse(text, first) for text in texts} for first in (True, False)}
        unreadable = [text for text in texts if not both[True][text] and not both[False][text]]
        table.refuse(cells.isin(unreadable), column, f"that is not a whole date. {_REMEDY}")
        orders[column] = {first for first, dates in both.items() if all(dates.values())}
        if not orders[column]:
            fewer = min(([text for text in texts if not dates[text]] for dates in both.values()), key=len)
            table.refuse(cells.isin(fewer), column, f"other rows have day and month the other way round. {_REMEDY}")
    shared = set.intersection(*orders.values())
    days = {}
    for column, both in readings.items():
        cells, possible = table.cells[column], shared or orders[column]
        if len(possible) > 1:
            unclear = [text for text in both[True] if both[True][text] != both[False][text]]
            table.refuse(cells.isin(unclear), column, f"it is not clear whether day or month comes first. {_REMEDY}")
        dates = {text: found for text, found in both[min(possible)].items() if found}
        placeholders = [text for text, found in dates.items() if found.year not in _YEARS]
        table.refuse(cells.isin(placeholders), column, "that cannot be a real date. Leave the cell empty")
        days[column] = cells.map({text: found.toordinal() for text, found in dates.items()}).astype(float)
    return days
