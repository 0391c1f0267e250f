"""The sections of an evaluation's page and of a comparison's, from their tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pulmo_ray.report import figures
from pulmo_ray.report.page import Picture, Section, p_text
from pulmo_ray.stats.metrics import metric_name
from pulmo_ray.stats.predictions import OVERALL
from pulmo_ray.stats.resampling import Resampler, fold_allowance
from pulmo_ray.stats.scores import ALL, POOLED, interval_text, overall_rows
from pulmo_ray.stats.survival import HAZARD_RATIO, hazard_ratio_text

_MAX_DRAWN_CLASSES, _MAX_COLUMNS = 20, 10
_BY_CLASS = {
    "By class": ("auc", "auprc", "sensitivity", "specificity", "ppv"),
    "Calibration by class": ("calibration_slope", "calibration_intercept", "observed_expected", "brier"),
}


def with_intervals(table: pd.DataFrame, *columns: str, digits: int = 3) -> list[str]:
    ends = table[list(columns or ("value", "low", "high"))].to_numpy(float)
    texts = [interval_text(value, low, high, digits) for value, low, high in ends]
    return [text.replace(" to ", "\u00a0to\u00a0") for text in texts]


def _with_thresholds(table: pd.DataFrame) -> pd.DataFrame:
    """Thresholds often lie very near 0 or 1, where three decimals would hide them."""
    return table.assign(threshold=table["threshold"].map("{:.7g}".format).replace("nan", ""))


def _wide(table: pd.DataFrame, rows: list[str], texts: list[str]) -> pd.DataFrame:
    """A column for each metric."""
    long = table[rows].assign(metric=table["metric"].map(metric_name), text=texts)
    return long.groupby([*rows, "metric"], sort=False, dropna=False)["text"].first().unstack(sort=False).reset_index()


def _whole(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["group"] == ALL].drop(columns="group")


def method(resampler: Resampler, folds: int) -> str:
    resamples = f"{resampler.replicates:,} resamples of patients (seed {resampler.seed})"
    if resampler.percentile:
        return f"Intervals are plain 95% percentiles of {resamples}. They are too narrow near 1 and across folds."
    widened = (
        f" Folds share their training patients, so the variance is multiplied by {fold_allowance(folds):.2f} "
        "(Nadeau and Bengio 2003)."
    )
    return f"95% intervals are from {resamples}, in Wilson's form, which holds near 0 and 1.{widened * (folds > 1)}"


@dataclass(frozen=True)
class Wording:
    """What an evaluation's page says beyond its tables.

    Attributes:
        method: How the intervals were made.
        rule: How the calls were made.
        positive: Of two classes, the one whose curves are drawn.
        by: The columns of subgroups.
        chance: The headline metric of a model that knows nothing.
        main_metrics: Those that are shown for subgroups.
        covariates: The columns that were adjusted for.
        time_label: The name of the column that times came from, which mostly tells their unit.
    """

    method: str
    rule: str
    positive: str | None
    by: list[str]
    time_label: str | None
    chance: float
    main_metrics: Sequence[str]
    covariates: list[str]


def evaluation_sections(tables: dict[str, pd.DataFrame], wording: Wording, worst: pd.DataFrame) -> Iterator[Section]:
    """Lay out the `tables`, which are named as their files, and the `worst` predictions."""
    yield Section("Cohort", "The patients who were scored.", tables["characteristics"])
    yield from _metric_sections(_whole(tables["metrics"]), wording)
    for name, sections in _SECTIONS_OF_TABLE.items():
        if name in tables:
            yield from sections(tables, wording)
    if tables["metrics"]["group"].nunique() > 1:
        yield from _subgroup_sections(tables, wording)
    if len(worst):
        shown = worst.drop(columns=["positive", "threshold", "order"], errors="ignore")
        shown = shown if shown.shape[1] <= _MAX_COLUMNS else shown.loc[:, ~shown.columns.str.startswith("prob_")]
        yield Section("Most confident errors", "These are worth a second look, at the slide and at its label.", shown)


def _metric_sections(scores: pd.DataFrame, wording: Wording) -> Iterator[Section]:
    is_pooled = scores["metric"].str.endswith(POOLED)
    scores, pooled, texts = scores[~is_pooled], scores[is_pooled], []
    if wording.positive and scores["class"].nunique() == 3:
        texts.append(f"The positive class is {wording.positive}. {wording.rule}")
    elif scores["class"].nunique() > 1:
        texts.append(f"Each class is scored against the rest, and these are their means. {wording.rule}")
    if len(pooled):
        name = metric_name(pooled["metric"].iloc[0].removesuffix(POOLED))
        texts.append(
            f"{name} compares only cases that one fold's model scored. With the scores of different models "
            f"pooled, it is {with_intervals(pooled)[-1]}."
        )
    if scores["metric"].str.endswith("_adjusted").any():
        texts.append(f"Adjustment is for {', '.join(wording.covariates)}.")
    overall = scores[scores["class"] == OVERALL]
    spreads = [f"{m:.4f} ± {s:.4f}" if np.isfinite(s) else "" for m, s in overall[["fold_mean", "fold_sd"]].to_numpy()]
    columns = {"estimate (95% CI)": with_intervals(overall), "over folds, mean ± SD": spreads, "note": overall["note"]}
    table = overall["metric"].map(metric_name).to_frame().assign(**columns)
    yield Section("Performance", " ".join(texts), table.loc[:, (table != "").any()])
    if scores["class"].nunique() > 3:
        own = scores[scores["class"] != OVERALL]
        for title, names in _BY_CLASS.items():
            rows = own[own["metric"].isin(names)]
            yield Section(title, table=_wide(rows, ["class"], with_intervals(rows)), level=3)
        if len(noted := own.loc[own["note"] != "", ["metric", "class", "note"]]):
            yield Section(
                "Remarks on the classes", table=noted.assign(metric=noted["metric"].map(metric_name)), level=3
            )


def _subgroup_sections(tables: dict[str, pd.DataFrame], wording: Wording) -> Iterator[Section]:
    metrics = tables["metrics"]
    shown = [name for name in (*wording.main_metrics, "hazard_ratio") if name != "f1"]
    groups = metrics[(metrics["class"] == OVERALL) & metrics["metric"].isin(shown)]
    main = groups[groups["metric"] == shown[0]]
    names = [f"{group} (n = {n:,})" for group, n in zip(main["group"], main["n"], strict=True)]
    label = f"{metric_name(shown[0])} (95% CI)"
    drawn = figures.forest(names, main[["value", "low", "high"]].to_numpy(), label, wording.chance)
    table = _wide(groups, ["group", "n", "patients"], with_intervals(groups))
    text = f"By {', '.join(wording.by)}. metrics.csv has every metric, and says why any is undefined."
    yield Section("Subgroups", text, table, [Picture("subgroups", "Dashed: chance.", drawn)])
    if "errors" in tables:
        errors = tables["errors"]
        errors = errors[errors["class"] == wording.positive] if wording.positive else errors
        yield Section("Errors by subgroup", table=errors, level=3)


def _curve_sections(tables: dict[str, pd.DataFrame], wording: Wording) -> Iterator[Section]:
    scores, positive = _whole(tables["metrics"]), wording.positive

    def drawn(name: str) -> pd.DataFrame:
        return tables[name][tables[name]["class"] == positive] if positive else tables[name]

    aucs = scores[scores["metric"] == "auc"].set_index("class")["value"].drop(OVERALL)
    classes = list(aucs.index)
    averaged = ", averaged over the folds' own curves" if tables["roc"]["threshold"].isna().all() else ""
    pictures = [
        Picture(
            "roc", f"ROC curves, each class against the rest{averaged}.", figures.roc(drawn("roc"), aucs.to_dict())
        ),
        Picture(
            "calibration",
            "Calibration in tenths, joined where sparse; 95% intervals.",
            figures.calibration(drawn("calibration")),
        ),
        Picture(
            "decision_curve",
            "Net benefit. Dotted: treat all. Dashed: treat none.",
            figures.decision(drawn("decision_curve")),
        ),
    ]
    if len(classes) <= _MAX_DRAWN_CLASSES:
        counts = _whole(tables["confusion"])["count"].to_numpy().reshape(len(classes), -1)
        pictures.insert(
            1, Picture("confusion", "Calls, shaded by the share of each label.", figures.confusion(counts, classes))
        )
    cut = f"The curves show the first {figures.MAX_CURVES} classes." if len(classes) > figures.MAX_CURVES else ""
    yield Section("Discrimination, calibration and net benefit", cut, pictures=pictures)
    if "operating_points" in tables:
        points = _with_thresholds(_whole(tables["operating_points"]))
        text = "Each class is called at or above its threshold. One fitted to these cases flatters the model."
        yield Section("Operating points", text, _wide(points, ["rule", "class", "threshold"], with_intervals(points)))
    if "triage" in tables:
        rows = _with_thresholds(tables["triage"])
        values = np.where(rows["value"].notna(), with_intervals(rows), "")
        table = rows.assign(metric=rows["metric"].map(metric_name), value=values).drop(columns=["low", "high"])
        text = (
            "A bar is met by the lower confidence bound. PPV clears cases from the threshold up, and NPV from it down."
        )
        yield Section("Triage", text, table)


def _survival_sections(tables: dict[str, pd.DataFrame], wording: Wording) -> Iterator[Section]:
    summary = tables["survival"]
    caption = "Kaplan-Meier curves with 95% bands; ticks are censored. " + hazard_ratio_text(
        *summary[HAZARD_RATIO].iloc[0]
    )
    if pd.notna(p := summary["logrank_p"].iloc[0]):
        caption += f" Log-rank p = {p_text(p)}."
    picture = Picture("kaplan_meier", caption, figures.kaplan_meier(_whole(tables["kaplan_meier"]), wording.time_label))
    table = summary.assign(
        hazard_ratio=with_intervals(summary, *HAZARD_RATIO, digits=2), logrank_p=summary["logrank_p"].map(p_text)
    )
    text = f"{wording.rule} Median follow-up is by reverse Kaplan-Meier."
    names = {
        "median_follow_up": "median follow-up",
        "median_survival_low": "median survival, low risk",
        "median_survival_high": "median survival, high risk",
        "logrank_p": "log-rank p",
    }
    table = table[["group", "patients", "events", *list(names)[:3], "hazard_ratio", "logrank_p"]].rename(columns=names)
    yield Section("Risk groups", text + " An empty median was not reached.", table, [picture])


def _horizon_sections(tables: dict[str, pd.DataFrame], wording: Wording) -> Iterator[Section]:
    rows = tables["horizon"]
    table = rows[["risk_group", "n", "predicted"]].assign(observed=with_intervals(rows, "observed", "low", "high"))
    picture = Picture("horizon", "Observed shares are Kaplan and Meier's, with 95% intervals.", figures.horizon(rows))
    text = (
        f"The share of patients with an event by time {rows['horizon'].iloc[0]:g}, from the lowest risks to the "
        "highest."
    )
    yield Section("Calibration at the horizon", text, table.dropna(axis="columns", how="all"), [picture])


def _agreement_sections(tables: dict[str, pd.DataFrame], wording: Wording) -> Iterator[Section]:
    rows = tables["agreement"]
    bias, low, high = rows[["bias", "limit_low", "limit_high"]].iloc[0]
    caption = f"Bland-Altman plot. The bias is {bias:.3g}; the 95% limits of agreement are {low:.3g} and {high:.3g}."
    pictures = [
        Picture("scatter", "Predictions against labels. Dashed: perfect agreement.", figures.scatter(rows)),
        Picture("bland_altman", caption, figures.bland_altman(rows)),
    ]
    text = "Concordance is Lin's coefficient. The C-index is the share of pairs that are put in the right order."
    yield Section("Agreement", text, pictures=pictures)


def _stage_sections(tables: dict[str, pd.DataFrame], wording: Wording) -> Iterator[Section]:
    counts = pd.crosstab(tables["stages"]["label_stage"], tables["stages"]["stage"]).reset_index()
    yield Section("Nodal stages", "Patients by the stage of their labels (rows) and of their calls (columns).", counts)


_SECTIONS_OF_TABLE = {
    "stages": _stage_sections,
    "agreement": _agreement_sections,
    "roc": _curve_sections,
    "kaplan_meier": _survival_sections,
    "horizon": _horizon_sections,
}


def comparison_sections(table: pd.DataFrame, method: str) -> Iterator[Section]:
    for metric, rows in table.groupby("metric", sort=False):
        overall = overall_rows(rows)
        names = [f"{a} − {b}" for a, b in zip(overall["a"], overall["b"], strict=True)]
        label = f"Difference in {metric_name(metric)} (95% CI)"
        drawn = figures.forest(names, overall[["difference", "low", "high"]].to_numpy(), label, 0)
        rows = rows.sort_values("class", key=lambda classes: classes != OVERALL, kind="stable")
        shown = rows[["a", "b", "class", "test", "value_a", "value_b"]].assign(
            difference=with_intervals(rows, "difference", "low", "high"),
            p=rows["p"].map(p_text),
            p_adjusted=rows["p_adjusted"].map(p_text),
            note=rows["note"],
        )
        yield Section(
            metric_name(metric), method, shown, [Picture(f"difference_{metric}", "Overall, by bootstrap.", drawn)]
        )
