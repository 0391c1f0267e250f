"""Differences between models on the same patients, or between cohorts."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special

from pulmo_ray.base.predictions import OVERALL, Classified, Predictions, Survival
from pulmo_ray.stats.delong import delong_variance
from pulmo_ray.stats.metrics import SMOOTH, WHY_UNDEFINED, calls_of, ratio, statistic_of
from pulmo_ray.stats.permutation import permutation_test
from pulmo_ray.stats.resampling import (
    Estimates,
    Resampler,
    estimate,
    fold_allowance,
    percentiles,
    variance,
)
from pulmo_ray.stats.scores import overall_is_mean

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
    """Every pair of aligned models. Holm's adjustment runs over the pairs, within a metric, class and test."""
    statistics = {name: statistic_of(found, metrics) for name, found in models.items()}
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
        rows = _with_differences(rows, is_mean=overall_is_mean(models[a]))
        tests = _tests(rows, models[a], models[b], estimates[a], estimates[b], resampler, paired, wilcoxon)
        tables += [table.assign(test=test) for test, table in tests]
    table = pd.concat(tables, ignore_index=True)
    table.loc[table["difference"].isna(), ["low", "high", "p"]] = np.nan
    table["p_adjusted"] = table.groupby(["metric", "class", "test"])["p"].transform(_holm)
    return table[[*COLUMNS, "note"]]


def overall_rows(table: pd.DataFrame, test: str = "bootstrap") -> pd.DataFrame:
    """Of a table of comparisons."""
    return table[(table["class"] == OVERALL) & (table["test"] == test)]


def _with_differences(rows: pd.DataFrame, is_mean: bool) -> pd.DataFrame:
    difference = rows["value_a"] - rows["value_b"]
    note = ("Undefined: " + rows["metric"].map(WHY_UNDEFINED)).where(difference.isna(), "")
    uneven = (rows["value_a"].isna() != rows["value_b"].isna()).groupby(rows["metric"]).transform("any")
    uneven &= (rows["class"] == OVERALL) & difference.notna() & is_mean
    return rows.assign(difference=difference.mask(uneven), note=note.mask(uneven, _UNEVEN))


def _support(found: Predictions, rows: pd.DataFrame) -> np.ndarray:
    """For each row, the patients of the rarest kind that its variance is estimated from."""

    def patients(kind: np.ndarray) -> int:
        return len(np.unique(found.cluster[kind]))

    if isinstance(found, Survival):
        return np.array([patients(found.event)])
    assert isinstance(found, Classified)
    truth, calls, counts = found.truth.T, calls_of(found).T, []
    for metric in rows["metric"].unique():
        kinds = {
            "auc": (truth, ~truth),
            "sensitivity": (truth,),
            "specificity": (~truth,),
            "ppv": (calls,),
            "npv": (~calls,),
            "f1": (truth | calls,),
        }
        own = np.min([list(map(patients, kind)) for kind in kinds.get(metric, (truth | ~truth,))], axis=0)
        counts += [*own, min(own[own > 0], default=0) if found.positive_index is None else own[found.positive_index]]
    return np.array(counts)


def _holm(p: pd.Series) -> pd.Series:
    """Not statsmodels', which collects garbage at every call: that took most of a sweep's analysis."""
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
    support = np.minimum(_support(a, rows), _support(b, rows))
    is_share = ~rows["metric"].isin(["auc", "c_index", *SMOOTH]).to_numpy()
    # As if half a patient more had favoured each side (Agresti and Min 2005): few disagreements prove little.
    least = allowance * ratio(np.ones(len(rows)), support**2)

    def wald(spread: np.ndarray, freedom: np.ndarray) -> pd.DataFrame:
        error = np.sqrt(spread + np.where(is_share | (spread < 1e-20), least, 0))
        half = special.stdtrit(freedom, 0.975) * error
        p = np.maximum(2 * special.stdtr(freedom, -np.abs(ratio(difference, error))), np.finfo(float).tiny)
        low, high = np.maximum(difference - half, -1), np.minimum(difference + half, 1)
        return rows.assign(
            low=low, high=high, p=p, note=rows["note"].mask((support == 1) & (rows["note"] == ""), _ALONE)
        )

    freedom = np.where(support > 1, support - 1, np.nan)
    bootstrap = wald(spread, freedom)
    if resampler.percentile:
        bootstrap["low"], bootstrap["high"] = percentiles(replicates)
    yield "bootstrap", bootstrap
    if paired:
        metrics = list(rows["metric"].unique())
        yield (
            "permutation",
            rows.assign(p=np.concatenate([permutation_test(a, b, m, resampler, allowance) for m in metrics])),
        )
        is_auc = (rows["metric"] == "auc").to_numpy()
        if is_auc.any() and a.has_independent_rows:
            assert isinstance(a, Classified) and isinstance(b, Classified)
            spread = np.zeros(len(rows))
            spread[is_auc] = allowance * delong_variance(a, b)
            yield "delong", wald(spread, np.where(support < _DELONG_NORMAL_FROM, freedom, np.inf))[is_auc]
    if wilcoxon:
        from scipy.stats import wilcoxon as signed_rank

        known = [row[np.isfinite(row)] for row in replicates]
        p = [signed_rank(row).pvalue if row.any() else 1.0 for row in known]
        yield "wilcoxon-replicates", rows.assign(p=p, note=_NOT_A_TEST)
