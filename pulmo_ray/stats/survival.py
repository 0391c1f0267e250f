"""Follow-up, Kaplan-Meier curves of risk groups, and the log-rank test. Each patient counts once."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from pulmo_ray.base.predictions import Survival
from pulmo_ray.stats.resampling import Z

RISK_GROUPS = ("low risk", "high risk")


def risk_groups(found: Survival) -> pd.DataFrame:
    """Folds' models have scales of their own, so a patient's mean risk is high if above the fold's median."""
    rows = found.frame()
    rows["risk"] = rows.groupby("patient_id")["risk"].transform("mean")
    rows = rows.sort_values(["time", "event"]).drop_duplicates("patient_id", keep="last")
    risks = rows.groupby("fold")["risk"]
    # By mid-rank, so that a score of few values is divided too.
    return rows.assign(high=risks.rank() > (risks.transform("size") + 1) / 2)


def _kaplan_meier(time: np.ndarray, event: np.ndarray) -> pd.DataFrame:
    """With Greenwood's interval on the log-log scale, which has none while the curve is at 0 or 1."""
    curve = stats.ecdf(stats.CensoredData.right_censored(time, event == 0)).sf
    at_risk = len(time) - np.searchsorted(np.sort(time), curve.quantiles)
    events = np.bincount(np.searchsorted(curve.quantiles, time), event).astype(int)
    alive = curve.probabilities
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = Z * np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))) / np.abs(np.log(alive))
        low, high = (np.where(np.isfinite(spread), alive ** np.exp(sign * spread), np.nan) for sign in (1, -1))
    return pd.DataFrame(
        {"time": curve.quantiles, "survival": alive, "low": low, "high": high, "at_risk": at_risk, "events": events}
    )


def _median(time: pd.Series, event: pd.Series) -> float:
    """NaN where the curve never falls to a half."""
    curve = _kaplan_meier(time.to_numpy(), event.to_numpy())
    return float(curve["time"][curve["survival"] <= 0.5 + 1e-12].min())


def kaplan_meier(patients: pd.DataFrame) -> pd.DataFrame:
    curves = {
        RISK_GROUPS[int(high)]: _kaplan_meier(rows["time"].to_numpy(), rows["event"].to_numpy())
        for high, rows in patients.groupby("high")
    }
    return pd.concat(curves, names=["risk_group"]).reset_index("risk_group").reset_index(drop=True)


def follow_up(rows: pd.DataFrame) -> pd.DataFrame:
    """One row. `median_follow_up` is by reverse Kaplan-Meier; `median_time` and its quartiles are plain."""
    quartiles = rows["time"].quantile([0.5, 0.25, 0.75])
    summary: dict[str, Any] = {"patients": len(rows), "events": rows["event"].sum()}
    summary["median_follow_up"] = _median(rows["time"], 1 - rows["event"])
    summary |= dict(zip(["median_time", "time_q1", "time_q3"], quartiles, strict=True))
    groups = [rows[~rows["high"]], rows[rows["high"]]]
    for name, group in zip(["median_survival_low", "median_survival_high"], groups, strict=True):
        summary[name] = _median(group["time"], group["event"]) if len(group) else np.nan
    statistic = p = np.nan
    if all(map(len, groups)) and summary["events"]:
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic, p = _log_rank(groups[1], groups[0])
    note = "" if np.isfinite(p) else "No log-rank test: it needs events while both risk groups are followed"
    return pd.DataFrame([summary | {"logrank_chi2": statistic**2, "logrank_p": p, "note": note}])


def _log_rank(*groups: pd.DataFrame) -> tuple[float, float]:
    samples = [stats.CensoredData.right_censored(g["time"].to_numpy(), g["event"].to_numpy() == 0) for g in groups]
    result = stats.logrank(*samples)
    return result.statistic, result.pvalue
