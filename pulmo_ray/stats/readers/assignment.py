"""A randomised crossover schedule."""

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.tables import read_table
from pulmo_ray.stats.readers.reads import CASE_COLUMNS, MAX_READS, READER_COLUMNS, names_in

SEQUENCES = {"assisted first": ("assisted", "unassisted"), "unassisted first": ("unassisted", "assisted")}


def read_readers(url: str, by: list[str]) -> pd.DataFrame:
    """Read `reader` and the columns to stratify by: those named, or else experience if it is there."""
    table = read_table(url, [*READER_COLUMNS, *by, "experience"])
    column = table.require(*READER_COLUMNS)
    strata = [table.require(name) for name in by] or list(filter(None, [table.find("experience")]))
    if taken := set(strata) & {"sequence", "period", "condition", "position", "task", "case"}:
        raise InputError(f"--by {min(taken)}: the schedule has a column of that name. Rename it in {url}.")
    readers = pd.DataFrame({"reader": names_in(table, column)} | {s: names_in(table, s) for s in strata if s != column})
    table.refuse(readers["reader"].duplicated(), column, "each reader may appear once")
    if len(readers) < 2:
        raise InputError(f"{url} has one reader, and a crossover needs two or more.")
    return readers.sort_values("reader", ignore_index=True)


def read_cases(url: str) -> pd.DataFrame:
    """Read `case` and any `task`. No other column is taken, so that a schedule never shows the truth."""
    table = read_table(url, [*CASE_COLUMNS, "task"])
    column, task = table.require(*CASE_COLUMNS), table.find("task")
    cases = pd.DataFrame(({"task": names_in(table, task)} if task else {}) | {"case": names_in(table, column)})
    return cases.drop_duplicates().sort_values(list(cases), ignore_index=True)


def allocate(readers: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Deal shuffled strata to the two sequences in turn: each stratum, and the whole, is balanced to within one."""
    dealt = readers.iloc[rng.permutation(len(readers))].sort_values(list(readers)[1:], kind="stable")
    turn = (np.arange(len(dealt)) + rng.integers(2)) % 2
    return dealt.assign(sequence=np.array(list(SEQUENCES))[turn]).sort_index()


def schedule(allocation: pd.DataFrame, cases: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Draw the schedule: every reader reads every case in each period, in an order of their own."""
    if (reads := 2 * len(allocation) * len(cases)) > MAX_READS:
        raise InputError(f"These readers and cases make {reads:,} reads; the limit is {MAX_READS:,}.")
    sittings = [
        cases.iloc[rng.permutation(len(cases))].assign(
            **reader, period=period, condition=condition, position=np.arange(1, len(cases) + 1)
        )
        for reader in allocation.to_dict("records")
        for period, condition in enumerate(SEQUENCES[reader["sequence"]], 1)
    ]
    columns = dict.fromkeys([*allocation, "period", "condition", "position", *cases])
    return pd.concat(sittings, ignore_index=True)[list(columns)]
