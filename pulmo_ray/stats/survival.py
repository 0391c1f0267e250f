"""Follow-up, Kaplan-Meier curves of risk groups, their hazard ratio and the log-rank test. Each patient counts once."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from pulmo_ray.stats.calibration import Estimate, undefined
from pulmo_ray.stats.cox import hazard_ratio
from pulmo_ray.stats.predictions import OVERALL, RISK_GROUPS, Survival
from pulmo_ray.stats.resampling import Z, fold_allowance

HAZARD_RATIO = ["hazard_ratio", "hazard_ratio_low", "hazard_ratio_high"]


def risk_groups(found: Survival) -> pd.DataFrame:
    """One row a patient, with `high` from the model's own calls.

    Without calls, a patient's mean risk is high if it is above the median of their fold.
    """
    rows = found.frame()
    if found.call is not None:
        rows["high"] = pd.Series(found.call).groupby(found.patient).transform("mean") > 0.5
    rows["risk"] = rows.groupby("patient_id")["risk"].transform("mean")
    rows = rows.sort_values(["time", "event"]).drop_duplicates("patient_id", keep="last")
    if found.call is not None:
        return rows
    risks = rows.groupby("fold")["risk"]
    # By mid-rank, so that a score of few values is divided too.
    return rows.assign(high=risks.rank() > (risks.transform("size") + 1) / 2)


def group_hazard_ratio(patients: pd.DataFrame, allowance: float = 1.0) -> tuple[float, float, float]:
    return hazard_ratio(patients, patients["high"].to_numpy(), allowance=allowance)


def hazard_ratios(found: Survival, allowance: float) -> list[Estimate]:
    """Estimate the hazard ratio of the risk groups, and that of one SD of risk within a fold; and both adjusted."""
    patients, rows = risk_groups(found), []
    risks = patients.groupby("fold")["risk"]
    standard = ((patients["risk"] - risks.transform("mean")) / risks.transform("std")).fillna(0).to_numpy()
    terms = {
        "hazard_ratio": (patients["high"].to_numpy(), None),
        "hazard_ratio_per_sd": (standard, patients["fold"].to_numpy()),
    }
    adjustments = {"": None} if found.covariates is None else {"": None, "_adjusted": found.covariates[patients.index]}
    for suffix, covariates in adjustments.items():
        for name, (term, strata) in terms.items():
            row = Estimate(name + suffix, OVERALL, *hazard_ratio(patients, term, covariates, strata, allowance))
            rows.append(undefined(row.metric, OVERALL, "too few events to tell") if np.isnan(row.value) else row)
    return rows


def hazard_ratio_text(value: float, low: float, high: float) -> str:
    if np.isnan(value):
        return "No hazard ratio: it needs events in both risk groups."
    if low > 1:
        direction = "the high-risk group has its events sooner"
    elif high < 1:
        direction = "the high-risk group has its events later, which is the wrong way round"
    else:
        direction = "the groups do not clearly differ" + (
            ", and the estimate points the wrong way" if value < 1 else ""
        )
    return f"Hazard ratio of high against low risk {value:.2f} (95% CI {low:.2f} to {high:.2f}): {direction}."


def risk_groups_text(found: Survival) -> str:
    patients = risk_groups(found)
    how = "are above the median risk" if found.call is None else "are called high risk"
    return (
        f"{patients['high'].sum():,} of {len(patients):,} patients {how}. "
        f"{hazard_ratio_text(*group_hazard_ratio(patients, fold_allowance(found.folds)))}"
    )


def survival_curve(time: np.ndarray, event: np.ndarray) -> pd.DataFrame:
    """Estimate a Kaplan-Meier curve.

    With Greenwood's interval on the log-log scale, which has none while the curve is at 0 or 1.
    """
    from scipy import stats  # It takes a second to import.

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
    curve = survival_curve(time.to_numpy(), event.to_numpy())
    return float(curve["time"][curve["survival"] <= 0.5 + 1e-12].min())


def kaplan_meier(patients: pd.DataFrame) -> pd.DataFrame:
    curves = {
        RISK_GROUPS[int(high)]: survival_curve(rows["time"].to_numpy(), rows["event"].to_numpy())
        for high, rows in patients.groupby("high")
    }
    return pd.concat(curves, names=["risk_group"]).reset_index("risk_group").reset_index(drop=True)


def follow_up(rows: pd.DataFrame, allowance: float = 1.0) -> pd.DataFrame:
    """One row. `median_follow_up` is by reverse Kaplan-Meier; `median_time` and its quartiles are plain."""
    quartiles = rows["time"].quantile([0.5, 0.25, 0.75])
    summary: dict[str, Any] = {"patients": len(rows), "events": rows["event"].sum()}
    summary["median_follow_up"] = _median(rows["time"], 1 - rows["event"])
    summary |= dict(zip(["median_time", "time_q1", "time_q3"], quartiles, strict=True))
    groups = [rows[~rows["high"]], rows[rows["high"]]]
    for name, group in zip(["median_survival_low", "median_survival_high"], groups, strict=True):
        summary[name] = _median(group["time"], group["event"]) if len(group) else np.nan
    summary |= dict(zip(HAZARD_RATIO, group_hazard_ratio(rows, allowance), strict=True))
    statistic = p = np.nan
    if all(map(len, groups)) and summary["events"]:
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = _log_rank(groups[1], groups[0]) / np.sqrt(allowance)
        p = 2 * ndtr(-abs(statistic))
    note = "" if np.isfinite(p) else "No log-rank test: it needs events while both risk groups are followed"
    return pd.DataFrame([summary | {"logrank_chi2": statistic**2, "logrank_p": p, "note": note}])


def _log_rank(*groups: pd.DataFrame) -> float:
    from scipy import stats

    samples = [stats.CensoredData.right_censored(g["time"].to_numpy(), g["event"].to_numpy() == 0) for g in groups]
    return stats.logrank(*samples).statistic
