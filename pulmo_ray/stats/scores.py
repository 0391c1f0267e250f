"""The metrics table: every metric with its interval, and its mean over folds."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import pluralize
from pulmo_ray.stats.metrics import WHY_UNDEFINED, Statistic, point, ratio
from pulmo_ray.stats.predictions import OVERALL, Predictions
from pulmo_ray.stats.resampling import Resampler, estimate, fold_allowance, variance

ALL, POOLED = "all", "_pooled"


def score_table(
    found: Predictions,
    resampler: Resampler,
    folds: int,
    make: Callable[..., Statistic],
) -> pd.DataFrame:
    """Tabulate the statistic that `make` gives for `found`.

    `folds` is that of the whole cohort, of which `found` may be a subgroup.
    """
    statistic = make(found)
    estimates = estimate(statistic, found.cluster, resampler, fold_allowance(folds))
    table = pd.DataFrame(statistic.keys, columns=["metric", "class"])
    table = table.assign(
        value=estimates.value, low=estimates.low, high=estimates.high, fold_mean=np.nan, fold_sd=np.nan
    )
    undefined = table["value"].isna()
    notes = table["metric"].map(WHY_UNDEFINED).where(undefined).radd("Undefined: ").fillna("")
    left_out = undefined.groupby(table["metric"]).transform("sum")
    is_partial = (table["class"] == OVERALL) & ~undefined & (left_out > 0) & statistic.overall_is_mean
    notes[is_partial] = [
        f"The mean leaves out {pluralize(count, 'undefined class', 'undefined classes')}"
        for count in left_out[is_partial]
    ]
    if folds > 1:
        table["fold_mean"], table["fold_sd"], defined = mean_over_folds(found, make)
        some_folds = (defined < folds) & (notes == "").to_numpy()
        notes[some_folds] = [f"Defined in {count} of {folds} folds" for count in defined[some_folds]]
    return table.assign(n=len(found), patients=found.patients, note=notes)


def mean_over_folds(found: Predictions, make: Callable[..., Statistic]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each quantity's mean and SD, and the number of folds in which it is defined."""
    parts = [found.rows(rows) for rows in pd.Series(found.fold).groupby(found.fold).indices.values()]
    values = np.column_stack([point(make(part), len(part)) for part in parts])
    defined = np.isfinite(values).sum(axis=1)
    return ratio(np.nansum(values, axis=1), defined), np.sqrt(variance(values)), defined


def stack_groups(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One table with a `group` column in front."""
    return pd.concat(tables, names=["group"]).reset_index("group").reset_index(drop=True)


def interval_text(value: float, low: float, high: float, digits: int = 3) -> str:
    if np.isnan(value):
        return "undefined"
    return f"{value:.{digits}f}" + ("" if np.isnan(low) else f" ({low:.{digits}f} to {high:.{digits}f})")


def overall_rows(table: pd.DataFrame, test: str = "bootstrap") -> pd.DataFrame:
    """Select one test's overall rows from a table of comparisons."""
    return table[(table["class"] == OVERALL) & (table["test"] == test)]
