"""Thresholds: Youden's, and those that meet a bar on PPV or NPV."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.stats.metrics import RATES, ClassMetrics, rankings_of, ratio
from pulmo_ray.stats.predictions import OVERALL, Classified
from pulmo_ray.stats.resampling import Resampler, fold_allowance, wilson
from pulmo_ray.stats.scores import score_table

FIXED, REFITTED = "fixed beforehand", "Youden, refitted on these cases (optimistic)"
_COLUMNS = ["rule", "class", "threshold", "metric", "value", "low", "high", "n", "note"]


def youden_thresholds(found: Classified) -> dict[int, float]:
    """Find Youden's threshold, by class index, for the classes that have one."""
    ones = np.ones((len(found), 1))
    fitted = [ranking.youden(ones)[0][0] for ranking in rankings_of(found.pooled())]
    return {index: float(threshold) for index, threshold in enumerate(fitted) if np.isfinite(threshold)}


def operating_points(
    found: Classified, resampler: Resampler, folds: int, fixed: Mapping[int, float] | None
) -> pd.DataFrame:
    """Rates of each class against the rest at `fixed` thresholds, or else at Youden's, refitted in each replicate."""
    thresholds = youden_thresholds(found) if fixed is None else fixed
    cuts = np.array([thresholds.get(index, np.inf) for index in range(len(found.classes))])

    def make(part: Classified) -> ClassMetrics:
        return ClassMetrics(part, None if fixed is None else part.probability >= cuts, RATES)

    table = score_table(found, resampler, folds, make)
    named = {found.classes[index]: threshold for index, threshold in thresholds.items()}
    if fixed is not None and len(fixed) < len(found.classes):
        table = table[table["class"].isin(named)]
    if fixed is None:
        table.loc[table["value"].isna() & (table["class"] != OVERALL), "note"] = "Undefined: needs cases of both kinds"
    return table.assign(rule=REFITTED if fixed is None else FIXED, threshold=table["class"].map(named))[_COLUMNS]


def _clearing(found: Classified, index: int, metric: str) -> pd.DataFrame:
    """For each threshold, surest first: the cases that it clears, and the share of them that are right.

    PPV clears cases at or above the threshold, and NPV those at or below it.
    """
    score, right = found.probability[:, index], (found.label == index) == (metric == "ppv")
    order = np.argsort(-score if metric == "ppv" else score, kind="stable")
    cleared = np.arange(1, len(order) + 1)
    # Kish's effective size, as if a patient's rows always agreed.
    earlier = pd.Series(order).groupby(found.cluster[order]).cumcount().to_numpy()
    size = cleared**2 / np.cumsum(2 * earlier + 1) / fold_allowance(found.folds)
    value = ratio(np.cumsum(right[order]), cleared)
    low, high = wilson(value, size)
    table = {"threshold": score[order], "value": value, "low": low, "high": high, "cleared": cleared}
    return pd.DataFrame(table).drop_duplicates("threshold", keep="last")


def triage(found: Classified, bars: Mapping[str, float], chosen_on: Classified | None = None) -> pd.DataFrame:
    """The threshold that clears most cases while the lower confidence bound meets the bar, and how it does here."""
    rows = []
    for metric, bar in bars.items():
        for index, name in enumerate(found.classes):
            here = _clearing(found, index, metric)
            options = here if chosen_on is None else _clearing(chosen_on, index, metric)
            meeting = options[options["low"] >= bar]
            rule = "chosen on these cases (optimistic)" if chosen_on is None else FIXED
            row: dict[str, Any] = {"rule": rule, "class": name, "metric": metric, "bar": bar, "cleared": 0}
            row["status"] = "not attainable"
            if len(meeting):
                threshold = meeting["threshold"].iloc[-1]
                reached = here[here["threshold"] >= threshold if metric == "ppv" else here["threshold"] <= threshold]
                row |= (reached.iloc[-1].to_dict() if len(reached) else {}) | {"threshold": threshold}
                row["status"] = "met" if row.get("low", 0) >= bar else "not met here"
            rows.append(row | {"cleared": int(row["cleared"]), "share_cleared": row["cleared"] / len(found)})
    columns = ["rule", "class", "metric", "bar", "status", "threshold", "value", "low", "high", "cleared"]
    return pd.DataFrame(rows, columns=[*columns, "share_cleared"])
