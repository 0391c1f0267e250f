"""DataFrames in place of the tables that verbs read and write. They take the same way in and out as files do."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.names import PATH_COLUMNS
from pulmo_ray.base.spelling import is_missing, key_of
from pulmo_ray.base.tables import as_csv, read_table

_PATHS = set(map(key_of, [*PATH_COLUMNS, "mask", "mask_path"]))
_TEXTS = {"sample_id", "patient_id", "slide_id", "id", "class", "group", "call", "positive", "reader", "case"}


def _saved(frame: pd.DataFrame, url: str, has_paths: bool) -> str:
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame.copy()
    for column in frame if has_paths else ():
        if key_of(str(column)) in _PATHS:  # They are relative to the working folder, and not to this file.
            cells = frame[column].fillna("").astype(str)
            frame[column] = cells.mask(~is_missing(cells), cells.map(storage.absolute))
    storage.write(url, as_csv(frame))
    return url


@contextmanager
def frames_as_files(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Put a private, temporary file in the place of each DataFrame among a verb's options."""
    with tempfile.TemporaryDirectory(prefix="pulmo-frames-") as folder:

        def as_file(name: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [as_file(f"{name}_{number}", item) for number, item in enumerate(value, 1)]
            is_frame = isinstance(value, pd.DataFrame)
            return _saved(value, storage.join(folder, f"{name}.csv"), name == "slides") if is_frame else value

        yield {name: as_file(name, value) for name, value in options.items()}


def read_frame(url: str) -> pd.DataFrame:
    """Read one of our own tables. Ids and classes stay text, and what is all numbers becomes numbers."""
    if len(lines := storage.read(url).splitlines()) < 2:
        return pd.DataFrame(columns=b"".join(lines).decode().split(","))
    cells = read_table(url, []).cells.reset_index(drop=True)
    texts = _TEXTS | ({"label"} if any(column.startswith("prob_") for column in cells) else set())
    for column in cells.columns.difference(list(texts)):
        numbers = pd.to_numeric(cells[column], errors="coerce")
        if cells[column].isin(["True", "False"]).all():
            cells[column] = cells[column] == "True"
        elif (numbers.notna() | (cells[column] == "")).all():
            cells[column] = numbers
    return cells
