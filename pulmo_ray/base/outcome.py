"""What every verb returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Outcome:
    """`summary` is what the command prints, and `table` its main table. Any `failures` make the exit status 1."""

    summary: str
    table: "pd.DataFrame"
    failures: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return "\n".join([self.summary, *self.failures])
