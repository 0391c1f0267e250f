"""From answers to a prediction's tables and page."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import some
from pulmo_ray.base.outcome import Outcome, failures_of, summary
from pulmo_ray.base.predictions import Classified, Predictions, with_outputs
from pulmo_ray.cohort.cohort import blank_predictions
from pulmo_ray.pipelines.predict.answers import Answers
from pulmo_ray.pipelines.predict.models import Frozen
from pulmo_ray.report.page import ATTENTION, Linked, Section, write_page
from pulmo_ray.stats.decisions import decide, triage_calls
from pulmo_ray.stats.metrics import statistic_of
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import calls_text, headline_text, score_table

_STAGES = ["tissue", "read", "encode", "predict", "heatmap"]
_PRINTED = 5


_NO_RISK_GROUPS = (
    "{} has no threshold that fits its risks, so its calls are empty. If it was trained by an earlier version, run "
    "the same `pulmo train` again: that keeps its folds, and gives it one."
)


def predictions_of(model: Frozen, samples: pd.DataFrame, answers: Answers) -> Predictions:
    """The samples that have an answer, with the model's calls."""
    found = answers.found[model.name]
    rows = samples[samples["sample_id"].isin(found)]
    outputs = np.array([found[sample].outputs for sample in rows["sample_id"]], float)
    truth = blank_predictions(rows, model.card.classes, model.card.positive)
    return decide(with_outputs(truth, outputs), model.rule)


def prediction_table(model: Frozen, samples: pd.DataFrame, answers: Answers) -> pd.DataFrame:
    found = predictions_of(model, samples, answers)
    unknown = [name for name in ("fold", "label", "time", "event") if name not in samples]
    table = found.frame().drop(columns=unknown, errors="ignore")
    if "call" not in table:
        table["call"] = None
    if model.card.ppv:
        assert isinstance(found, Classified)
        triage = triage_calls(found.classes, found.probability, model.rule)
        table.insert(table.columns.get_loc("call") + 1, "triage", triage)
    return table


def describe(row: dict[str, object]) -> str:
    """One row of predictions in a few words."""
    if "risk" in row:
        return f"{row['call']} ({row['risk']:+.3f})" if row["call"] else f"risk {row['risk']:.3f}"
    score = f"{row['prob_' + str(row['call'])]:.3f}"
    if "threshold" in row:
        score = f"{row['positive']} {row['prob_' + str(row['positive'])]:.3f}, threshold {row['threshold']:.3f}"
    triage = f", triage: {row['triage']}" if "triage" in row else ""
    return f"{row['call']} ({score}){triage}"


def slide_table(answers: Answers) -> pd.DataFrame:
    """What became of each slide. Under several recipes, the worst."""
    rows: dict[str, tuple[str, int | None, str]] = {}
    for supply in answers.supplies.values():
        rows |= {name: ("done", None, "") for name in supply.files if name not in rows}
        for name, entry in supply.entries.items():
            if rows.get(name, ("done",))[0] == "done":
                tiles = entry.shard.tiles if entry.shard and entry.status == "done" else 0
                rows[name] = (entry.status, tiles, entry.reason)
    rows |= {name: ("failed", None, reason) for name, reason in answers.failures.items()}
    table = pd.DataFrame(
        [(name, *rows[name]) for name in sorted(rows)], columns=["slide_id", "status", "tiles", "reason"]
    )
    return table.astype({"tiles": "Int64"})


def write_results(answers: Answers, samples: dict[str, pd.DataFrame], notes: list[str]) -> Outcome:
    output, slides = answers.output, slide_table(answers)
    answers.keep_only(samples)
    tables = {name: prediction_table(model, samples[name], answers) for name, model in answers.models.items()}
    for name, table in tables.items():
        output.write_csv(answers.models[name].path("predictions.csv"), table)
    seconds = pd.DataFrame([answers.seconds.get(name, {}) for name in slides["slide_id"]], columns=_STAGES, dtype=float)
    timings = slides[["slide_id", "tiles"]].join(seconds.assign(total=seconds.sum(axis=1)).round(3))
    output.write_csv("timings.csv", timings[slides["status"] == "done"])
    output.write_csv("slides.csv", slides)

    unanswered = slides[slides["status"] != "done"]
    empty = slides[slides["status"] == "empty"]
    notes = [
        *dict.fromkeys(notes),
        *(f"No prediction for {some(rows['slide_id'])}: {why}." for why, rows in empty.groupby("reason")),
    ]
    lead = []
    for name, model in answers.models.items():
        lead.append(_tally(model, tables[name]))
        if answers.config.labels and len(tables[name]):
            lead += _scores(predictions_of(model, samples[name], answers))
        if not model.card.classes and not model.rule.thresholds:
            notes.append(_NO_RISK_GROUPS.format(model.url))
    sections = [Section("Slides without a prediction", table=unanswered.drop(columns="tiles"))] * bool(len(unanswered))
    sections += [part for name, table in tables.items() for part in _sections(answers.models[name], table, answers)]
    page = write_page(output, "Predictions", lead, notes, sections)
    output.delete_stale()
    listing = output.path("<model>/" * (len(tables) > 1) + "predictions.csv")
    table = (
        tables[""] if "" in tables else pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)
    )
    return Outcome(summary(lead + notes, predictions=listing, report=page), table, failures_of(slides))


def _scores(found: Predictions) -> list[str]:
    headline = score_table(found, Resampler(), 1, partial(statistic_of, metrics=["auc"]))
    return [headline_text(headline), calls_text(found)]


def _tally(model: Frozen, table: pd.DataFrame) -> str:
    if 0 < len(table) <= _PRINTED:
        verb = "is called" if table["call"].notna().all() else "has"
        text = "; ".join(f"{row['sample_id']} {verb} {describe(row)}" for row in table.to_dict("records"))
    else:
        calls = table["call"].value_counts().items()
        text = "".join([f"{len(table):,} predictions", *(f"; {count:,} {call}" for call, count in calls)])
    return f"{model.name}: {text}." if model.name else f"{text}."


def _sections(model: Frozen, table: pd.DataFrame, answers: Answers) -> Iterator[Section]:
    card = model.card
    folds = f"Fold {min(model.folds)} of" if len(model.folds) < len(card.weights) else "The folds' mean of"
    thresholds = model.rule.thresholds
    if card.positive in thresholds and len(card.classes) == 2:
        thresholds = {card.positive: thresholds[card.positive]}
    cuts = ", ".join(f"{name} from {value:.3g}" for name, value in thresholds.items())
    rule = f"Thresholds, fixed in training: {cuts}." if cuts else "It has no thresholds."
    text = f"{folds} {card.aggregator} on {card.recipe.encoder}. {rule}"
    yield Section(model.name or "Calls", text, table.dropna(axis="columns", how="all") if len(table) else None)
    pictures = [
        Linked(model.path(path), f"{path.partition('/')[2].rpartition('.')[0]}: {caption}")
        for row in table.to_dict("records")
        for path in answers.found[model.name][row["sample_id"]].pictures
        if (caption := {"png": describe(row), "jpg": "top tiles"}.get(path.rpartition(".")[2]))
    ]
    if pictures:
        yield Section("Heatmaps", ATTENTION, pictures=pictures, level=3)
