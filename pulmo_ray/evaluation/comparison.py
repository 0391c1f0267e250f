"""Differences between models on the same patients, or between cohorts."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special

from pulmo_ray.evaluation.metrics import crossed
from pulmo_ray.stats.metrics import CORRELATIONS, SMOOTH, UNBOUNDED, WHY_UNDEFINED, ratio
from pulmo_ray.stats.predictions import OVERALL, Predictions
from pulmo_ray.stats.resampling import (
    Estimates,
    Resampler,
    estimate,
    fold_allowance,
    percentiles,
    permutation_p,
    variance,
)
from pulmo_ray.tasks.registry import task_of

COLUMNS = ["a", "b", "metric", "class", "test", "difference", "low", "high", "p", "p_adjusted", "value_a", "value_b"]
_DELONG_NORMAL_FROM = 10
_UNEVEN = "Undefined: the two means are over different classes. Compare class by class"
_ALONE = "No variance can be estimated: a class has one patient"
_NOT_A_TEST = "Not a test on patients: p shrinks as replicates are added"


def compare(
    models: dict[str, Predictions],
    metrics: Sequence[str],
    resampler: Resampler,
    *,
    paired: bool = True,
    against_first: bool = False,
    wilcoxon: bool = False,
) -> pd.DataFrame:
    """Test every pair of aligned models. Holm's adjustment runs over the pairs, within a metric, class and test."""
    task = task_of(next(iter(models.values())))
    metrics = sorted(metrics, key=task.metrics.index)
    statistics = {name: task.statistic(found, metrics) for name, found in models.items()}
    allowances = {name: fold_allowance(found.folds) for name, found in models.items()}
    estimates = {
        name: estimate(statistics[name], found.cluster, resampler, allowances[name], 0 if paired else index)
        for index, (name, found) in enumerate(models.items())
    }
    tables = []
    for a, b in combinations(models, 2):
        if against_first and a != next(iter(models)):
            break
        rows = pd.DataFrame(statistics[a].keys, columns=["metric", "class"])
        rows = rows.assign(a=a, b=b, value_a=estimates[a].value, value_b=estimates[b].value)
        rows = _with_differences(rows, is_mean=statistics[a].overall_is_mean)
        tests = _tests(rows, models[a], models[b], estimates[a], estimates[b], resampler, paired, wilcoxon)
        tables += [table.assign(test=test) for test, table in tests]
    table = pd.concat(tables, ignore_index=True)
    table.loc[table["difference"].isna(), ["low", "high", "p"]] = np.nan
    table["p_adjusted"] = table.groupby(["metric", "class", "test"])["p"].transform(holm)
    return table[[*COLUMNS, "note"]]


def _with_differences(rows: pd.DataFrame, is_mean: bool) -> pd.DataFrame:
    difference = rows["value_a"] - rows["value_b"]
    note = ("Undefined: " + rows["metric"].map(WHY_UNDEFINED)).where(difference.isna(), "")
    uneven = (rows["value_a"].isna() != rows["value_b"].isna()).groupby(rows["metric"]).transform("any")
    uneven &= (rows["class"] == OVERALL) & difference.notna() & is_mean
    return rows.assign(difference=difference.mask(uneven), note=note.mask(uneven, _UNEVEN))


def holm(p: pd.Series) -> pd.Series:
    """Adjust p-values by Holm's method.

    Not statsmodels', which collects garbage at every call: that took most of a sweep's analysis.
    """
    known = p.dropna().sort_values()
    return (known * np.arange(len(known), 0, -1)).cummax().clip(upper=1).reindex(p.index)


def _tests(
    rows: pd.DataFrame,
    a: Predictions,
    b: Predictions,
    of_a: Estimates,
    of_b: Estimates,
    resampler: Resampler,
    paired: bool,
    wilcoxon: bool,
) -> Iterator[tuple[str, pd.DataFrame]]:
    difference, replicates = rows["difference"].to_numpy(), of_a.replicates - of_b.replicates
    allowance = max(fold_allowance(a.folds), fold_allowance(b.folds))
    spread = allowance * variance(replicates)
    if not paired:
        spread = sum(fold_allowance(m.folds) * variance(e.replicates) for m, e in [(a, of_a), (b, of_b)])
    task, metrics = task_of(a), list(rows["metric"].unique())
    support = np.minimum(task.support(a, metrics), task.support(b, metrics))
    is_share = ~rows["metric"].isin(["auc", "c_index", *SMOOTH]).to_numpy()
    limit = np.select([rows["metric"].isin(UNBOUNDED), rows["metric"].isin(CORRELATIONS)], [np.inf, 2], 1)
    # As if half a patient more had favoured each side (Agresti and Min 2005): few disagreements prove little.
    least = allowance * ratio(np.ones(len(rows)), support**2)

    def wald(spread: np.ndarray, freedom: np.ndarray) -> pd.DataFrame:
        error = np.sqrt(spread + np.where(is_share | (spread < 1e-20), least, 0))
        half = special.stdtrit(freedom, 0.975) * error
        p = np.maximum(2 * special.stdtr(freedom, -np.abs(ratio(difference, error))), np.finfo(float).tiny)
        low, high = np.maximum(difference - half, -limit), np.minimum(difference + half, limit)
        return rows.assign(
            low=low, high=high, p=p, note=rows["note"].mask((support == 1) & (rows["note"] == ""), _ALONE)
        )

    freedom = np.where(support > 1, support - 1, np.nan)
    bootstrap = wald(spread, freedom)
    if resampler.percentile:
        bootstrap["low"], bootstrap["high"] = percentiles(replicates)
    yield "bootstrap", bootstrap
    if paired:
        p_values = [permutation_test(a, b, metric, resampler, allowance) for metric in metrics]
        yield "permutation", rows.assign(p=np.concatenate(p_values))
        is_auc = (rows["metric"] == "auc").to_numpy()
        if is_auc.any() and a.has_independent_rows:
            spread = np.zeros(len(rows))
            spread[is_auc] = allowance * task.delong_variance(a, b)
            yield "delong", wald(spread, np.where(support < _DELONG_NORMAL_FROM, freedom, np.inf))[is_auc]
    if wilcoxon:
        from scipy.stats import wilcoxon as signed_rank

        known = [row[np.isfinite(row)] for row in replicates]
        p = [signed_rank(row).pvalue if row.any() else 1.0 for row in known]
        yield "wilcoxon-replicates", rows.assign(p=p, note=_NOT_A_TEST)


def permutation_test(a: Predictions, b: Predictions, metric: str, resampler: Resampler, allowance: float) -> np.ndarray:
    """Return the p of each key of `metric`, by exchanging the two models' predictions within patients."""
    # Where the two models have different folds, a pair counts if it is within a fold of both.
    measure = task_of(a).exchange_measure(a, b, metric, crossed(a.fold, b.fold))
    observed = measure(np.ones((len(a), 1)))[:, 0]
    return permutation_p(observed, resampler.permute(measure, a.cluster), allowance)
