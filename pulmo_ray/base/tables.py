"""The one reader for users' tables (CSV, TSV, Excel, Parquet), and the one writer for ours."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, format_list, pluralize, suggest
from pulmo_ray.base.spelling import codes_of, is_missing, key_of, lacks_result, one_spelling

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *WORKBOOK_SUFFIXES)
MAX_BYTES = 2**30
_HEADER_WITHIN = 50
# Spreadsheets run a cell that starts like this as a formula. An apostrophe in front keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_FOOTER = re.compile(r"(?i)((grand |sub ?)?totals?|sum|mean|average|median|count)\W*(\(?n ?= ?\d+\)?)?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A user's table. Every cell is stripped text, so `007` survives. The index holds each row's number in the file."""

    url: str
    cells: pd.DataFrame

    def find(self, *names: str) -> str | None:
        """The column called by the first of `names` that the table has, however it is spelt there."""
        for name in names:
            matches = [c for c in self.cells if c == name] or [c for c in self.cells if key_of(c) == key_of(name)]
            if len(matches) > 1:
                raise InputError(f"{self.url} has {len(matches)} columns named '{name}'. Rename all but one.")
            if matches:
                return matches[0]
        return None

    def require(self, *names: str, remedy: str = "") -> str:
        if column := self.find(*names):
            return column
        hint = suggest(names[0], filter(None, self.cells.columns))
        raise InputError(f"{self.url} has no column '{names[0]}'. {remedy} {hint}".replace("  ", " "))

    def rows(self, keep: pd.Series | np.ndarray) -> "Table":
        return Table(self.url, self.cells[keep])

    def refuse(self, bad: pd.Series | np.ndarray, column: str, problem: str) -> None:
        """Stop at the first bad row, naming it and its value."""
        rows = self.cells.index[np.asarray(bad)]
        if len(rows):
            others = f" ({pluralize(len(rows) - 1, 'more row is', 'more rows are')} like it)" if len(rows) > 1 else ""
            value = self.cells.at[rows[0], column]
            raise InputError(f"{self.url}, row {rows[0]}: {column} is '{value}'{others}: {problem}.")

    def texts(self, column: str) -> pd.Series:
        """A column in which every row must have a value."""
        self.refuse(self.cells[column] == "", column, "every row needs a value")
        return self.cells[column]

    def categories(self, column: str) -> pd.Series:
        """A column with one spelling of each value, and NaN where it is missing."""
        return one_spelling(self.cells[column]).mask(lacks_result(self.cells[column]))

    def require_plain_commas(self, column: str) -> None:
        """Refuse a column of numbers in which every comma may mark either decimals or thousands."""
        cells = self.cells[column]
        commas = cells[cells.str.contains(",", regex=False)]
        if len(commas) and commas.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").all():
            self.refuse(cells.isin(commas), column, "the comma may mark decimals or thousands. Write it without")

    def numbers(self, column: str, *, optional: bool = False) -> np.ndarray:
        """Read a column of finite numbers, with decimal points or commas. An `optional` one is NaN where missing."""
        self.require_plain_commas(column)
        cells = self.cells[column]
        plain = cells.str.replace(",", ".", regex=False).str.replace("−", "-", regex=False)
        percent = plain.str.endswith("%").to_numpy()
        plain = plain.str.rstrip("% \u00a0")
        valid = plain.str.fullmatch(_NUMBER.pattern, case=False).to_numpy()
        values = np.full(len(cells), np.nan)
        values[valid] = [float(text) for text in plain[valid]]
        values[percent] /= 100
        bad = ~np.isfinite(values)
        if optional:
            bad[bad] = ~lacks_result(cells[bad]).to_numpy()
        self.refuse(bad, column, "a number is needed")
        return values


def read_table(url: str, expect: Iterable[str | None]) -> Table:
    """Read a table. The columns that the caller may `expect` tell the header from titles, and pick the sheet."""
    file = storage.stat(url)
    if file is None:
        raise InputError(f"{url}: no such file. Check the path.")
    if file.size > MAX_BYTES:
        raise InputError(f"{url} is over {MAX_BYTES // 2**30} GB, the limit for a table. Keep only the columns needed.")
    data = storage.read(url)
    wanted = {key_of(name) for name in expect if name}
    try:
        starts = [list(islice(reading, _HEADER_WITHIN)) for reading in _readings(url, data)]
        headers = [_header(rows, wanted) for rows in starts]
        best = max(range(len(headers)), key=lambda index: headers[index][0])
        rows = list(next(islice(_readings(url, data), best, None)))
    except UnicodeDecodeError as error:
        raise InputError(f"{url} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from error
    except Exception as error:  # The parsers of three formats have no error in common.
        raise InputError(f"{url} cannot be read as a table: {error}") from error
    return _table(url, rows, headers[best][1])


def _readings(url: str, data: bytes) -> Iterator[Iterable[Sequence[Any]]]:
    """The ways in which the file might hold the table: each of its sheets, or each separator."""
    if url.lower().endswith(".parquet"):
        import pyarrow.parquet as pq

        table = pq.read_table(io.BytesIO(data))
        yield [table.column_names, *zip(*(column.to_pylist() for column in table.columns), strict=True)]
    elif url.lower().endswith(WORKBOOK_SUFFIXES):
        from python_calamine import CalamineWorkbook

        book, has_merges = CalamineWorkbook.from_filelike(io.BytesIO(data)), not url.lower().endswith(".ods")
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
            rows = sheet.to_python(skip_empty_area=False)
            # A cell that is merged down a column is stored in its first row alone.
            for (top, column), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
                for row in rows[top + 1 : bottom + 1]:
                    row[column : column + 1] = rows[top][column : column + 1]
            yield rows
    else:
        text = data.decode("utf-8-sig").rstrip("\x1a")
        for separator in ",\t;|":
            yield _records(text, separator)


def _records(text: str, separator: str) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    start = 0
    for record in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        # An unclosed quote takes the rest of the file as one cell, and the parser does not mind.
        end = lines.tell()
        if end == len(text) and record and "\n" in record[-1].strip() and text.count('"', start) % 2:
            raise ValueError(f"the quote on line {text.count(chr(10), 0, start) + 1} is never closed")
        start = end
        yield record


def _header(rows: list[Sequence[Any]], wanted: set[str]) -> tuple[tuple[int, int], int]:
    """How well the likeliest header matches, and its position: the most expected names, else the first wide row."""
    filled = [[text for cell in row if (text := _text(cell))] for row in rows]
    widest = max(map(len, filled), default=0)
    scores = [(len(wanted & {key_of(text) for text in row}), 2 * len(row) > widest) for row in filled]
    position = scores.index(max(scores)) if scores else 0
    return ((scores[position][0], len(filled[position])) if scores else (0, 0)), position


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        text = cell.replace("\u200b", "").replace("\ufeff", "").strip()
        return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return cell.isoformat(" ") if isinstance(cell, datetime) else str(cell)


def _is_footer(texts: list[str]) -> bool:
    """Whether a last row sums up the others: it starts with a word such as Total, and has only figures after that."""
    first, *others = filter(None, texts)
    return bool(_FOOTER.fullmatch(first)) and all(re.search(r"\d", text) for text in others)


def _table(url: str, rows: list[Sequence[Any]], header_at: int) -> Table:
    header = [_text(cell) for cell in rows[header_at]] if rows else []
    body = {}
    for number, row in enumerate(rows[header_at + 1 :], header_at + 2):
        texts = [_text(cell) for cell in row]
        if any(texts[len(header) :]):
            raise InputError(
                f"{url}, row {number} has more cells than the header ({len(texts)} against {len(header)}). "
                "Put quotes around values that contain the separator."
            )
        if any(texts) and texts != header:
            body[number] = (texts + [""] * len(header))[: len(header)]
    while len(body) > 1 and _is_footer(body[next(reversed(body))]):
        body.popitem()
    if not body:
        raise InputError(f"{url} has no rows below a header.")
    return Table(url, pd.DataFrame(list(body.values()), index=list(body), columns=header, dtype=str))


def as_csv(frame: pd.DataFrame) -> bytes:
    """A CSV whose text stays text in a spreadsheet. `read_table` takes the protection off again."""

    def protect(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    safe = frame.copy()
    for column in safe.select_dtypes(exclude=["number", "bool"]):
        safe[column] = safe[column].map(protect)
    return safe.rename(columns=protect).to_csv(index=False, lineterminator="\n").encode()


def stated_codes(table: Table, name: str, values: tuple[str, ...]) -> np.ndarray | None:
    """Each row's position in `values`, from an optional column. None if it is absent or empty."""
    if (column := table.find(name)) is None:
        return None
    codes = codes_of(table.cells[column], values)
    if (codes < 0).all() and is_missing(table.cells[column]).all():
        return None
    table.refuse(codes < 0, column, f"write one of {format_list(values, 10)} in every row, or rename the column")
    return codes
