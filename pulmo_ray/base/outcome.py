"""What every verb returns, and what it says meanwhile."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.log import log

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Outcome:
    """The result of a verb.

    `summary` is what the command prints, and `table` its main table. Any `failures` make the exit status 1.
    """

    summary: str
    table: "pd.DataFrame"
    failures: list[str] = field(default_factory=list)
    log: str = ""
    folder: str = ""

    def read(self, name: str) -> "pd.DataFrame":
        """Read another of the result's tables, such as "predictions"."""
        from pulmo_ray.base.frames import read_frame

        if not self.folder or not storage.stat(url := storage.join(self.folder, f"{name}.csv")):
            raise InputError(f"This result has no table {name}.csv.")
        return read_frame(url)

    def __repr__(self) -> str:
        return "\n".join([self.summary, *self.failures])


def summary(lines: Iterable[str], **files: str) -> str:
    """Join the lines, and then say where each file is."""
    width = max(map(len, files)) + 2
    return "\n".join([*lines, *(f"{name.capitalize() + ':':{width}}{url}" for name, url in files.items())])


def failures_of(slides: "pd.DataFrame") -> list[str]:
    """List the failures in a table of slide_id, status and reason."""
    failed = slides[slides["status"] == "failed"]
    return list(dict.fromkeys(failed["slide_id"] + ": " + failed["reason"]))


def none_usable(failures: list[str], listing: str) -> InputError:
    return InputError(f"No slide is usable. {format_list(failures, 3)}. All are listed in {listing}.")


def say(*lines: str) -> None:
    """Tell the user news while the work goes on. It stays out of stdout, which has the result."""
    for line in lines:
        log.info(line)
        print(line, file=sys.stderr, flush=True)
