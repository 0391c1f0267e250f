"""`pulmo evaluate`: predictions -> subgroups and thresholds -> tables -> page."""

from dataclasses import dataclass
from functools import partial

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.prediction_table import read_predictions
from pulmo_ray.base.predictions import Classified, Predictions, Survival, class_index, positive_class
from pulmo_ray.base.tables import write_csv
from pulmo_ray.cohort.subgroups import subgroups
from pulmo_ray.config.options import flag
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.pipelines.runtime.tasks import cells_of, mapper
from pulmo_ray.report.evaluation import evaluation_sections, method
from pulmo_ray.report.page import Section, write_page
from pulmo_ray.stats import curves, operating
from pulmo_ray.stats.alignment import aligned
from pulmo_ray.stats.metrics import calls_of, statistic_of
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, headline_text, score_table, stack_groups

Tables = dict[str, pd.DataFrame]
_HEADERS = (
    *(b"group,rule,class,", b"rule,class,metric,", b"group,risk_group,", b"group,patients,events,median_follow_up"),
    *(b"group,label,call,", b"group,class,true_positives", b"class,threshold,", b"class,predicted,observed,"),
)


@dataclass(frozen=True)
class Evaluation:
    tables: Tables
    lead: str
    notes: list[str]
    sections: list[Section]


def run(config: EvaluateConfig) -> Outcome:
    found = evaluation(config, config.patient_col)
    page = write_page(config.out, "Evaluation", [found.lead], found.notes, found.sections)
    files = {"metrics": storage.join(config.out, "metrics.csv"), "report": page}
    return Outcome(summary([found.lead, *found.notes], **files), found.tables["metrics"])


def evaluation(config: EvaluateConfig, patient_col: str | None = None) -> Evaluation:
    """Write the tables. `patient_col` is that of the predictions."""
    found, table, notes = read_predictions(config.predictions, patient_col)
    members, remarks = subgroups(found, table, config)
    groups = {ALL: found} | {name: found.rows(rows) for name, rows in members.items()}
    notes += remarks
    positive = _positive(found, config)
    reference = _reference(found, config, notes)
    given = _given_thresholds(found, config, positive)
    with mapper(sum(map(cells_of, groups.values())) * config.resamples, config.address) as share:
        resampler = Resampler(
            config.resamples, seed=config.seed, percentile=config.intervals == "percentile", map=share
        )
        make = partial(statistic_of, thresholds=given)
        tables = {"metrics": stack_groups({n: score_table(g, resampler, found.folds, make) for n, g in groups.items()})}
        if isinstance(found, Classified):
            tables |= _class_tables(groups, given, reference, resampler, config)  # type: ignore[arg-type]
        else:
            tables |= _survival_tables(groups)  # type: ignore[arg-type]
    if isinstance(found, Classified) and len(found.classes) == 2 and len(given) == 1:
        [(index, threshold)] = given.items()
        notes.append(f"A case is called {found.classes[index]} at a probability of {threshold:g} or more.")

    _write(tables, config)
    sections = list(evaluation_sections(tables, method(resampler, found.folds), positive, config.by))
    return Evaluation(tables, headline_text(tables["metrics"]), notes, sections)


def _positive(found: Predictions, config: EvaluateConfig) -> str | None:
    if not isinstance(found, Classified):
        for name in ("positive", "threshold", "thresholds_from", "refit_youden", "ppv", "npv"):
            if getattr(config, name):
                raise InputError(f"{flag(name)} is for classes, and {config.predictions} is of survival.")
        return None
    return positive_class(found.classes, config.positive)


def _given_thresholds(found: Predictions, config: EvaluateConfig, positive: str | None) -> dict[int, float]:
    thresholds = {}
    for text in config.threshold:
        assert isinstance(found, Classified)
        name, _, number = text.rpartition("=")
        value = pd.to_numeric(number, errors="coerce")
        if not 0 <= value <= 1 or not (name := name or positive or ""):
            raise InputError(f"--threshold {text}: write a class and a probability, such as {found.classes[-1]}=0.3.")
        thresholds[class_index(found.classes, name, "--threshold")] = float(value)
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
    if shared := set(found.patient) & set(other.patient):
        notes.append(f"{len(shared):,} patient ids are also in {config.thresholds_from}. They must be other people.")
    return other


def _class_tables(
    groups: dict[str, Classified],
    given: dict[int, float],
    reference: Classified | None,
    resampler: Resampler,
    config: EvaluateConfig,
) -> Tables:
    found, calls = groups[ALL], {name: calls_of(group, given) for name, group in groups.items()}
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
    from pulmo_ray.stats import survival  # scipy.stats takes a second to import.

    everyone = survival.risk_groups(groups[ALL])
    patients = {name: everyone[everyone["patient_id"].isin(group.patient)] for name, group in groups.items()}
    return {
        "survival": stack_groups({name: survival.follow_up(rows) for name, rows in patients.items()}),
        "kaplan_meier": stack_groups({name: survival.kaplan_meier(rows) for name, rows in patients.items()}),
    }


def _write(tables: Tables, config: EvaluateConfig) -> None:
    """An earlier evaluation's other tables go, lest they be taken for this one's. They are known by their header."""
    for name in config.tables:
        url = storage.join(config.out, f"{name}.csv")
        if name in tables:
            write_csv(url, tables[name])
        elif storage.stat(url) and storage.read(url).startswith(_HEADERS):
            storage.delete(url)
