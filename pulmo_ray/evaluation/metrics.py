"""The metrics of any task's predictions, as tables and in words."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import format_list, pluralize
from pulmo_ray.stats.predictions import OVERALL, Predictions
from pulmo_ray.stats.resampling import Resampler, estimate, fold_allowance
from pulmo_ray.stats.scores import ALL, POOLED, mean_over_folds, score_table
from pulmo_ray.tasks.registry import task_of


def metrics_table(found: Predictions, resampler: Resampler, folds: int) -> pd.DataFrame:
    """Make the rows of metrics.csv for one group. Across folds, the rank metric is also given with rows pooled."""
    task = task_of(found)
    table = score_table(found, resampler, folds, task.statistic)
    if fitted := task.model_metrics(found, resampler, fold_allowance(folds)):
        rows = pd.DataFrame(fitted).rename(columns={"name": "class"}).assign(n=len(found), patients=found.patients)
        table = pd.concat([table, rows], ignore_index=True)
    if folds == 1:
        return table
    pooled = score_table(found.pooled(), resampler, folds, partial(task.statistic, metrics=[task.rank_metric]))
    pooled = pooled.assign(metric=pooled["metric"] + POOLED, fold_mean=np.nan, fold_sd=np.nan)
    pooled.loc[pooled["value"].notna(), "note"] = "Ranks the scores of different models against each other"
    return pd.concat([table, pooled], ignore_index=True)


def headline_table(found: Predictions, resampler: Resampler, folds: int) -> pd.DataFrame:
    task = task_of(found)
    return score_table(found, resampler, folds, partial(task.statistic, metrics=[task.headline]))


def headline_estimate(
    found: Predictions, resampler: Resampler, groups: np.ndarray | None = None
) -> tuple[float, float, float]:
    """Return the headline metric and its interval.

    With `groups`, numbered from 0, it is the rank metric over pairs within a group.
    """
    task, allowance = task_of(found), fold_allowance(found.folds)
    if groups is not None:
        found = replace(found, fold=crossed(found.fold, groups))
    metric = task.headline if groups is None else task.rank_metric
    scores = estimate(task.statistic(found, [metric]), found.cluster, resampler, allowance)
    return scores.value[-1], scores.low[-1], scores.high[-1]


def crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the combinations of two groupings, from 0."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def over_folds(found: Predictions, metrics: Sequence[str]) -> pd.DataFrame:
    """Tabulate the overall metrics' `fold_mean` and `fold_sd`."""
    make = partial(task_of(found).statistic, metrics=metrics)
    mean, sd, _ = mean_over_folds(found, make)
    table = pd.DataFrame(make(found).keys, columns=["metric", "class"]).assign(fold_mean=mean, fold_sd=sd)
    return table[table["class"] == OVERALL].drop(columns="class")


def lead_text(found: Predictions, metrics: pd.DataFrame) -> list[str]:
    """Give the headline of a table of metrics, and how the calls fared, as a sentence each."""
    task = task_of(found)
    row = metrics[(metrics["class"] == OVERALL) & (metrics["metric"] == task.headline)].iloc[0]
    name = task.headline_name[0].upper() + task.headline_name[1:]
    cohort = f"{pluralize(row['n'], 'sample')} of {pluralize(row['patients'], 'patient')}"
    if np.isnan(row["value"]):
        return [f"{name} on {cohort}. {row['note']}.", task.calls_text(found)]
    score = f"{name} {row['value']:.3f} (95% CI {row['low']:.3f} to {row['high']:.3f})"
    if np.isfinite(row["fold_sd"]):
        score += f"; over folds {row['fold_mean']:.3f} ± {row['fold_sd']:.3f}"
    note = f" {row['note']}." if row["note"] else ""
    return [f"{score}; {cohort}.{note}", task.calls_text(found)]


def cautions(found: Predictions, metrics: pd.DataFrame) -> list[str]:
    """Say what a reader of these metrics should be wary of."""
    task, lines = task_of(found), []
    overall = metrics[(metrics["class"] == OVERALL) & (metrics["group"] == ALL)].set_index("metric")
    if overall.at[task.headline, "low"] <= task.chance:
        lines.append(f"The interval of the {task.headline_name} reaches chance, so the model may know nothing.")
    groups = metrics[(metrics["class"] == OVERALL) & (metrics["metric"] == task.headline)]
    if len(worse := groups.loc[groups["high"] < overall.at[task.headline, "value"], "group"]):
        lines.append(f"The model does clearly worse in {format_list(worse)} than in the whole cohort.")
    return [*lines, *task.cautions(found, overall)]
