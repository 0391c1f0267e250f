"""The metrics table: every metric with its interval, and its mean over folds."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import many
from pulmo_ray.base.predictions import OVERALL, Classified, Predictions, Survival
from pulmo_ray.stats.metrics import WHY_UNDEFINED, Statistic, point, ratio, statistic_of
from pulmo_ray.stats.resampling import Resampler, estimate, fold_allowance, variance
from pulmo_ray.stats.survival import risk_groups_text

ALL, POOLED = "all", "_pooled"


def score_table(
    found: Predictions,
    resampler: Resampler,
    folds: int,
    make: Callable[..., Statistic] = statistic_of,
) -> pd.DataFrame:
    """`folds` is that of the whole cohort, of which `found` may be a subgroup."""
    statistic = make(found)
    estimates = estimate(statistic, found.cluster, resampler, fold_allowance(folds))
    table = pd.DataFrame(statistic.keys, columns=["metric", "class"])
    table = table.assign(
        value=estimates.value, low=estimates.low, high=estimates.high, fold_mean=np.nan, fold_sd=np.nan
    )
    undefined = table["value"].isna()
    notes = table["metric"].map(WHY_UNDEFINED).where(undefined).radd("Undefined: ").fillna("")
    left_out = undefined.groupby(table["metric"]).transform("sum")
    is_partial = (table["class"] == OVERALL) & ~undefined & (left_out > 0) & overall_is_mean(found)
    notes[is_partial] = [
        f"The mean leaves out {many(count, 'undefined class', 'undefined classes')}" for count in left_out[is_partial]
    ]
    if folds > 1:
        table["fold_mean"], table["fold_sd"], defined = _by_fold(found, make)
        some_folds = (defined < folds) & (notes == "").to_numpy()
        notes[some_folds] = [f"Defined in {count} of {folds} folds" for count in defined[some_folds]]
    return table.assign(n=len(found), patients=found.patients, note=notes)


def overall_is_mean(found: Predictions) -> bool:
    return isinstance(found, Classified) and found.positive_index is None


def metrics_table(found: Predictions, resampler: Resampler, folds: int) -> pd.DataFrame:
    """The rows of metrics.csv for one group. Across folds, the headline is also given with all rows pooled."""
    table = score_table(found, resampler, folds)
    if folds == 1:
        return table
    pooled = score_table(found.pooled(), resampler, folds, partial(statistic_of, metrics=["auc"]))
    pooled = pooled.assign(metric=pooled["metric"] + POOLED, fold_mean=np.nan, fold_sd=np.nan)
    pooled.loc[pooled["value"].notna(), "note"] = "Ranks the scores of different models against each other"
    return pd.concat([table, pooled], ignore_index=True)


def _by_fold(found: Predictions, make: Callable[..., Statistic]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each quantity's mean and SD, and the number of folds in which it is defined."""
    parts = [found.rows(rows) for rows in pd.Series(found.fold).groupby(found.fold).indices.values()]
    values = np.column_stack([point(make(part), len(part)) for part in parts])
    defined = np.isfinite(values).sum(axis=1)
    return ratio(np.nansum(values, axis=1), defined), np.sqrt(variance(values)), defined


def over_folds(found: Predictions, metrics: Sequence[str]) -> pd.DataFrame:
    """The overall metrics' `fold_mean` and `fold_sd`."""
    make = partial(statistic_of, metrics=metrics)
    mean, sd, _ = _by_fold(found, make)
    table = pd.DataFrame(make(found).keys, columns=["metric", "class"]).assign(fold_mean=mean, fold_sd=sd)
    return table[table["class"] == OVERALL].drop(columns="class")


def headline_metric(found: Predictions) -> str:
    return "c_index" if isinstance(found, Survival) else "auc"


def headline_estimate(found: Predictions, resampler: Resampler) -> tuple[float, float, float]:
    """Macro AUC or the C-index, and its interval."""
    scores = estimate(statistic_of(found, ["auc"]), found.cluster, resampler, fold_allowance(found.folds))
    return scores.value[-1], scores.low[-1], scores.high[-1]


def stack_groups(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One table with a `group` column in front."""
    return pd.concat(tables, names=["group"]).reset_index("group").reset_index(drop=True)


def interval_text(value: float, low: float, high: float, digits: int = 3) -> str:
    if np.isnan(value):
        return "undefined"
    return f"{value:.{digits}f}" + ("" if np.isnan(low) else f" ({low:.{digits}f} to {high:.{digits}f})")


def headline_text(table: pd.DataFrame) -> str:
    """The first overall metric of a score table, as a sentence."""
    row = table[table["class"] == OVERALL].iloc[0]
    name = "C-index" if row["metric"] == "c_index" else "AUC" if table["class"].nunique() <= 3 else "Macro AUC"
    cohort = f"{row['n']:,} samples of {row['patients']:,} patients"
    if np.isnan(row["value"]):
        return f"{name} on {cohort}. {row['note']}."
    folds = f"; over folds {row['fold_mean']:.3f} ± {row['fold_sd']:.3f}" if np.isfinite(row["fold_sd"]) else ""
    return f"{name} {row['value']:.3f} (95% CI {row['low']:.3f} to {row['high']:.3f}){folds}; {cohort}." + (
        f" {row['note']}." if row["note"] else ""
    )


def calls_text(found: Predictions) -> str:
    """Say how the calls fared, in one sentence."""
    if isinstance(found, Survival):
        return risk_groups_text(found)
    assert isinstance(found, Classified)
    is_right = found.called == found.label
    if (positive := found.positive_index) is None:
        return f"The call is right for {is_right.sum():,} of {len(found):,} samples."

    def rate(rows: np.ndarray) -> str:
        return (
            f"{is_right[rows].mean():.3f} ({is_right[rows].sum():,} of {rows.sum():,})" if rows.any() else "undefined"
        )

    sensitivity, specificity = rate(found.label == positive), rate(found.label != positive)
    return f"Calling {found.classes[positive]}: sensitivity {sensitivity}, specificity {specificity}."
