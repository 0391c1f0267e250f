"""`pulmo evaluate`: predictions -> subgroups and thresholds -> tables -> page."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.prediction_table import read_predictions
from pulmo_ray.base.predictions import Classified, Predictions, Survival, class_index, positive_class
from pulmo_ray.base.tables import Table
from pulmo_ray.cohort.overlap import Roster, find_overlap
from pulmo_ray.cohort.subgroups import subgroups
from pulmo_ray.config.options import flag
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.pipelines.runtime.tasks import cells_of, mapper
from pulmo_ray.report.evaluation import evaluation_sections, method
from pulmo_ray.report.page import Section, page_files, write_page
from pulmo_ray.stats import curves, operating, survival
from pulmo_ray.stats.alignment import aligned
from pulmo_ray.stats.metrics import calls_of
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, calls_text, headline_text, metrics_table, stack_groups

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Evaluation:
    tables: Tables
    lead: list[str]
    notes: list[str]
    sections: list[Section]


def run(config: EvaluateConfig) -> Outcome:
    found, table, notes = read_predictions(config.predictions, config.patient_col)
    results = [*table_files(found, config), *page_files(figure_names(found, config.by))]
    with output_folder(config.out, "evaluate", results) as output:
        scored = evaluation(found, table, config, output)
        notes += scored.notes
        page = write_page(output, "Evaluation", scored.lead, notes, scored.sections)
    lines = summary([*scored.lead, *notes], metrics=output.path("metrics.csv"), report=page)
    return Outcome(lines, scored.tables["metrics"])


def table_files(found: Predictions, config: EvaluateConfig) -> list[str]:
    """The tables that `evaluation` writes."""
    if isinstance(found, Survival):
        return ["metrics.csv", "survival.csv", "kaplan_meier.csv"]
    files = ["metrics.csv", "confusion.csv", "errors.csv", "roc.csv", "calibration.csv", "decision_curve.csv"]
    if config.threshold or config.thresholds_from or config.refit_youden:
        files.append("operating_points.csv")
    if config.ppv or config.npv:
        files.append("triage.csv")
    return files


def figure_names(found: Predictions, by: list[str]) -> list[str]:
    names = ["kaplan_meier"] if isinstance(found, Survival) else ["roc", "confusion", "calibration", "decision_curve"]
    return [*names, "subgroups"] if by else names


def evaluation(found: Predictions, table: Table | None, config: EvaluateConfig, output: Output) -> Evaluation:
    """Score predictions, and write the tables. `table` is the file that they were read from, if any."""
    members, notes = subgroups(found, table, config)
    positive = _positive(found, config)
    reference = _reference(found, config, notes)
    given = _given_thresholds(found, config, positive)
    rule = _rule_text(found)
    if isinstance(found, Classified):
        found = replace(found, positive=positive)
        if len(found.classes) == 2 and given:
            [(index, threshold)] = given.items()
            rule = f"A case is called {found.classes[index]} at a probability of {threshold:g} or more."
            notes.append(rule)
            found = replace(found, call=np.where(found.probability[:, index] >= threshold, index, 1 - index))
    groups = {ALL: found} | {name: found.rows(rows) for name, rows in members.items()}
    with mapper(sum(map(cells_of, groups.values())) * config.resamples, config.address) as share:
        resampler = Resampler(
            config.resamples, seed=config.seed, percentile=config.intervals == "percentile", map=share
        )
        tables = {"metrics": stack_groups({n: metrics_table(g, resampler, found.folds) for n, g in groups.items()})}
        if isinstance(found, Classified):
            tables |= _class_tables(groups, given, reference, resampler, config)  # type: ignore[arg-type]
        else:
            tables |= _survival_tables(groups)  # type: ignore[arg-type]

    for name, scores in tables.items():
        output.write_csv(f"{name}.csv", scores)
    sections = list(evaluation_sections(tables, method(resampler, found.folds), positive, config.by, rule))
    return Evaluation(tables, [headline_text(tables["metrics"]), calls_text(found)], notes, sections)


def _rule_text(found: Predictions) -> str:
    assert isinstance(found, Classified | Survival)
    if found.call is not None:
        return "The calls are the model's own, from the call column."
    if isinstance(found, Survival):
        return "The table has no calls, so high risk is above the median of these patients, within each fold."
    return "The table has no calls, so the likeliest class is called."


def _positive(found: Predictions, config: EvaluateConfig) -> str | None:
    if not isinstance(found, Classified):
        for name in ("positive", "threshold", "thresholds_from", "refit_youden", "ppv", "npv"):
            if getattr(config, name):
                raise InputError(f"{flag(name)} is for classes, and {config.predictions} is of survival.")
        return None
    return positive_class(found.classes, config.positive or found.positive)


def _given_thresholds(found: Predictions, config: EvaluateConfig, positive: str | None) -> dict[int, float]:
    thresholds: dict[int, float] = {}
    for text in config.threshold:
        assert isinstance(found, Classified)
        name, _, number = text.rpartition("=")
        value = pd.to_numeric(number, errors="coerce")
        if not 0 <= value <= 1 or not (name := name or positive or ""):
            raise InputError(f"--threshold {text}: write a class and a probability, such as {found.classes[-1]}=0.3.")
        if thresholds.setdefault(class_index(found.classes, name, "--threshold"), float(value)) != value:
            raise InputError(f"--threshold is given twice for {name}. Give one.")
        if len(thresholds) == len(found.classes) == 2:
            raise InputError("--threshold: of two classes, one's threshold decides both. Give only one.")
    return thresholds


def _reference(found: Predictions, config: EvaluateConfig, notes: list[str]) -> Classified | None:
    if not config.thresholds_from:
        return None
    given = read_predictions(config.thresholds_from, config.patient_col)[0]
    other = aligned(found, given, (config.predictions, config.thresholds_from), paired=False)
    assert isinstance(found, Classified) and isinstance(other, Classified)
    # Two hospitals may both have a sample 001, but not with the same probabilities.
    ours, theirs = (set(zip(p.sample, map(bytes, p.probability.round(6)), strict=True)) for p in (found, other))
    if 2 * len(ours & theirs) > len(set(found.sample) & set(other.sample)):
        raise InputError(
            f"{config.thresholds_from} holds {len(ours & theirs):,} of the samples that are evaluated, so its "
            "thresholds are not fixed beforehand. Give it other patients, or use --refit-youden."
        )
    shared = find_overlap(Roster.of(other.patient), found.patient)
    if shared.is_certain:
        raise InputError(
            f"{config.thresholds_from} has, of those who are evaluated, {shared.describe()}. So its thresholds are "
            "not fixed beforehand. Give it other patients, or use --refit-youden."
        )
    if shared.ids:
        notes.append(
            f"{len(shared.ids):,} patient ids are also in {config.thresholds_from}. They must be other people."
        )
    return other


def _class_tables(
    groups: dict[str, Classified],
    given: dict[int, float],
    reference: Classified | None,
    resampler: Resampler,
    config: EvaluateConfig,
) -> Tables:
    found, calls = groups[ALL], {name: calls_of(group) for name, group in groups.items()}
    tables = {
        "confusion": stack_groups({name: curves.confusion(g, calls[name]) for name, g in groups.items()}),
        "errors": stack_groups({name: curves.errors(g, calls[name]) for name, g in groups.items()}),
        "roc": curves.roc_curves(found),
        "calibration": curves.calibration(found),
        "decision_curve": curves.decision_curves(found),
    }
    fixed = given or (operating.youden_thresholds(reference) if reference else {})
    if rules := [fixed] * bool(fixed) + [None] * config.refit_youden:
        tables["operating_points"] = stack_groups(
            {
                name: pd.concat(operating.operating_points(group, resampler, found.folds, rule) for rule in rules)
                for name, group in groups.items()
            }
        )
    if bars := {metric: bar for metric, bar in [("ppv", config.ppv), ("npv", config.npv)] if bar}:
        tables["triage"] = operating.triage(found, bars, reference)
    return tables


def _survival_tables(groups: dict[str, Survival]) -> Tables:
    everyone = survival.risk_groups(groups[ALL])
    patients = {name: everyone[everyone["patient_id"].isin(group.patient)] for name, group in groups.items()}
    return {
        "survival": stack_groups({name: survival.follow_up(rows) for name, rows in patients.items()}),
        "kaplan_meier": stack_groups({name: survival.kaplan_meier(rows) for name, rows in patients.items()}),
    }
