"""The sections of an evaluation's page and of a comparison's, from their tables."""

from collections.abc import Iterator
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

_MAX_DRAWN_CLASSES = 20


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
        time_label: The name of the column that times came from, which mostly tells their unit.
    """

    method: str
    rule: str
    positive: str | None
    by: list[str]
    time_label: str | None


def evaluation_sections(tables: dict[str, pd.DataFrame], wording: Wording) -> Iterator[Section]:
    """Lay out the `tables`, which are named as their files. Each that is there brings its own sections."""
    positive, by = wording.positive, wording.by
    is_pooled = tables["metrics"]["metric"].str.endswith(POOLED)
    metrics, pooled = tables["metrics"][~is_pooled], _whole(tables["metrics"][is_pooled])
    scores, texts = _whole(metrics), [wording.method]
    if scores["class"].nunique() > 1:
        overall = (
            f"the positive class, {positive}" if scores["class"].nunique() == 3 else "their mean, or plain accuracy"
        )
        texts.insert(0, f"Each class is scored against the rest; overall is {overall}. {wording.rule}")
    if len(pooled):
        texts.append(
            f"The {metric_name(pooled['metric'].iloc[0].removesuffix(POOLED))} compares only cases that one fold's "
            f"model scored. With the scores of different models pooled, it is {with_intervals(pooled)[-1]}."
        )
    scores = scores.sort_values("class", key=lambda classes: classes == OVERALL, kind="stable")
    yield Section("Metrics", " ".join(texts), _wide(scores, ["class"], with_intervals(scores)))
    if scores["fold_mean"].notna().any():
        spreads = [f"{m:.4f} ± {s:.4f}".replace("nan", "–") for m, s in scores[["fold_mean", "fold_sd"]].to_numpy()]
        yield Section("Over folds", "Mean ± sample SD.", _wide(scores, ["class"], spreads))
    if (scores["note"] != "").any():
        yield Section("Remarks on the metrics", table=scores.loc[scores["note"] != "", ["metric", "class", "note"]])
    for name, sections in _SECTIONS_OF_TABLE.items():
        if name in tables:
            yield from sections(tables, wording)
    groups = metrics[metrics["class"] == OVERALL]
    if groups["group"].nunique() > 1:
        main = groups[groups["metric"] == groups["metric"].iloc[0]]
        label = f"{metric_name(main['metric'].iloc[0])} (95% CI)"
        names = [f"{group} (n = {n:,})" for group, n in zip(main["group"], main["n"], strict=True)]
        drawn = figures.forest(names, main[["value", "low", "high"]].to_numpy(), label, None)
        table = _wide(groups, ["group", "n", "patients"], with_intervals(groups))
        text = f"By {', '.join(by)}. A mean leaves out the classes that a subgroup lacks; metrics.csv says where."
        yield Section("Subgroups", text, table, [Picture("subgroups", "Discrimination by subgroup.", drawn)])
        if "errors" in tables:
            errors = tables["errors"]
            yield Section("Errors by subgroup", table=errors[errors["class"] == positive] if positive else errors)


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
    yield Section("Risk groups", text, table.drop(columns=HAZARD_RATIO[1:]), [picture])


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
