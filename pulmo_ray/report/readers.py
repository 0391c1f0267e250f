"""The sections of a reader study's page."""

from collections.abc import Iterator
from itertools import islice

import pandas as pd

from pulmo_ray.report import figures
from pulmo_ray.report.evaluation import with_intervals
from pulmo_ray.report.page import Picture, Section, p_text
from pulmo_ray.stats.readers.analysis import FAILURES, OUTCOMES
from pulmo_ray.stats.readers.points import Curves
from pulmo_ray.stats.readers.reads import CONDITIONS
from pulmo_ray.stats.scores import ALL

MAX_POINT_FIGURES = 12
_TWO_WAY = ["estimate", "two_way_low", "two_way_high"]
_INTERVALS = (
    "The two-way interval treats both readers and cases as random, and so speaks of new readers on new cases. The GEE "
    "interval is the paper's: it clusters on reader-case pairs for overall accuracy, and on readers elsewhere."
)


def _shown(rows: pd.DataFrame) -> pd.DataFrame:
    table = rows[["analysis", "group"]].assign(analysis=rows["analysis"].str.replace("_", " "))
    if rows["two_way_low"].notna().any():
        table["two-way (95% CI)"] = with_intervals(rows, *_TWO_WAY, digits=2)
        table["two-way p"] = rows["two_way_p"].map(p_text)
        table["GEE (95% CI)"] = with_intervals(rows, "estimate", "low", "high", digits=2)
        table["GEE p"] = rows["p"].map(p_text)
    else:
        table["estimate (95% CI)"] = with_intervals(rows, "estimate", "low", "high")
        table["p"], table["count"] = rows["p"].map(p_text), rows["count"].astype(str).fillna("")
    table = table.assign(n=rows["n"], note=rows["note"])
    return table.loc[:, (table != "").any()]


def _forest(rows: pd.DataFrame, name: str, label: str) -> list[Picture]:
    if (rows := rows[(rows["analysis"] == name) & rows["estimate"].notna()]).empty:
        return []
    drawn = figures.forest(list(rows["group"]), rows[_TWO_WAY].to_numpy(), f"{label} (two-way 95% CI)", 1, log=True)
    return [Picture(name, "Assisted against unassisted.", drawn)]


def reader_sections(results: pd.DataFrame) -> Iterator[Section]:
    def of(*analyses: str) -> pd.DataFrame:
        return results[results["analysis"].isin(analyses)]

    by_reader = of("reader_accuracy")["estimate"].to_numpy().reshape(-1, 2)
    lines = Picture("reader_accuracy", "Each reader's accuracy.", figures.paired(by_reader, CONDITIONS, "Accuracy"))
    effects = of("odds_ratio", "period_interaction", "first_period_odds_ratio")
    text = (
        f"Odds ratios of a correct diagnosis. {_INTERVALS} Difficulty comes from the other readers' unassisted reads."
    )
    yield Section("Effect on accuracy", text, _shown(effects), [*_forest(effects, "odds_ratio", "Odds ratio"), lines])
    yield Section("Accuracy", "Intervals allow for both readers and cases.", _shown(of("accuracy")))
    if len(rows := of("time_ratio")):
        yield Section(
            "Time", "Ratios of geometric mean times.", _shown(rows), _forest(rows, "time_ratio", "Time ratio")
        )
    if len(rows := of("confidence_difference", "cohens_d")):
        yield Section("Confidence", "Assisted minus unassisted; Cohen's d is in pooled SDs.", _shown(rows))
    text = "Intervals are from resamples of cases; p is from exchanging the two conditions within cases."
    yield Section("Agreement between readers", text, _shown(of("fleiss_kappa", "fleiss_kappa_difference")))
    if len(rows := of(*OUTCOMES, *FAILURES, "model_wrong", "adoption_when_wrong")):
        whole = rows[(rows["group"] == ALL) & rows["analysis"].isin([*OUTCOMES, *FAILURES])]
        names = list(whole["analysis"].str.replace("_", " "))
        drawn = figures.bars(
            names, whole[["estimate", "low", "high"]].to_numpy(float), "Share of paired reads (95% CI)"
        )
        text = (
            "Each assisted read beside the same reader's unassisted one. Failed divides into missed opportunity, "
            "accuracy loss and both failed. Strict harm is a right diagnosis given up for the model's wrong one."
        )
        yield Section("Outcome classes", text, _shown(rows), [Picture("outcomes", "All tasks and readers.", drawn)])


def points_section(points: pd.DataFrame, curves: Curves) -> Section:
    pictures = []
    for number, ((task, name), own) in enumerate(islice(points.groupby(["task", "class"]), MAX_POINT_FIGURES), 1):
        caption = f"{name} against the rest" + ("." if task == ALL else f", in {task}.")
        pictures.append(Picture(f"readers_{number}", caption, figures.readers(own, curves.get((task, name)))))
    text = "A grey line joins one reader's two conditions. reader_points.csv has every point, with its intervals."
    return Section("Sensitivity and specificity", text, pictures=pictures)
