"""From answers to a prediction's tables and page."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import some
from pulmo_ray.base.outcome import Outcome, failures_of, summary
from pulmo_ray.base.tables import write_csv
from pulmo_ray.mil.calls import call_table
from pulmo_ray.pipelines.predict.answers import Answers
from pulmo_ray.pipelines.predict.models import Frozen
from pulmo_ray.report.page import ATTENTION, Linked, Section, write_page

_STAGES = ["tissue", "read", "encode", "predict", "heatmap"]
_PRINTED = 5


def prediction_table(model: Frozen, samples: pd.DataFrame, answers: Answers) -> pd.DataFrame:
    found = answers.found[model.name]
    rows = samples[samples["sample_id"].isin(found)].reset_index(drop=True)
    known = rows[[name for name in ("sample_id", "patient_id", "label", "time", "event") if name in rows]]
    calls = call_table(model.card, np.array([found[sample]["outputs"] for sample in rows["sample_id"]]))
    return known.astype({"event": int} if "event" in known else {}).join(calls)


def describe(row: dict[str, object]) -> str:
    """One row of predictions in a few words."""
    if "risk" in row:
        return f"{row.get('call', 'risk')} ({row['risk']:.3f})"
    triage = f", triage: {row['triage']}" if "triage" in row else ""
    return f"{row['call']} ({row['prob_' + str(row['call'])]:.3f}){triage}"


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
    out, slides = answers.config.out, slide_table(answers)
    tables = {name: prediction_table(model, samples[name], answers) for name, model in answers.models.items()}
    for name, table in tables.items():
        write_csv(storage.join(out, answers.models[name].path("predictions.csv")), table)
    seconds = pd.DataFrame([answers.seconds.get(name, {}) for name in slides["slide_id"]], columns=_STAGES, dtype=float)
    timings = slides[["slide_id", "tiles"]].join(seconds.assign(total=seconds.sum(axis=1)).round(3))
    write_csv(storage.join(out, "timings.csv"), timings[slides["status"] == "done"])
    write_csv(storage.join(out, "slides.csv"), slides)

    unanswered = slides[slides["status"] != "done"]
    empty = slides[slides["status"] == "empty"]
    notes = [
        *dict.fromkeys(notes),
        *(f"No prediction for {some(rows['slide_id'])}: {why}." for why, rows in empty.groupby("reason")),
    ]
    lead = [_tally(answers.models[name], table) for name, table in tables.items()]
    sections = [Section("Slides without a prediction", table=unanswered.drop(columns="tiles"))] * bool(len(unanswered))
    sections += [part for name, table in tables.items() for part in _sections(answers.models[name], table, answers)]
    page = write_page(out, "Predictions", lead, notes, sections)
    listing = storage.join(out, "<model>/" * (len(tables) > 1) + "predictions.csv")
    table = (
        tables[""] if "" in tables else pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)
    )
    return Outcome(summary(lead + notes, predictions=listing, report=page), table, failures_of(slides))


def _tally(model: Frozen, table: pd.DataFrame) -> str:
    if 0 < len(table) <= _PRINTED:
        text = "; ".join(f"{row['sample_id']} is called {describe(row)}" for row in table.to_dict("records"))
    else:
        calls = table["call"].value_counts().items() if "call" in table else ()
        text = "".join([f"{len(table):,} predictions", *(f"; {count:,} {call}" for call, count in calls)])
    return f"{model.name}: {text}." if model.name else f"{text}."


def _sections(model: Frozen, table: pd.DataFrame, answers: Answers) -> Iterator[Section]:
    card = model.card
    folds = f"Fold {min(model.folds)} of" if len(model.folds) < len(card.weights) else "The folds' mean of"
    cuts = {card.positive: card.thresholds[card.positive]} if card.positive in card.thresholds else card.thresholds
    rule = ", ".join(f"{name} from {value:.3g}" for name, value in cuts.items())
    rule = f"Thresholds, fixed on validation rows: {rule}." if cuts else "It has no thresholds of its own."
    text = f"{folds} {card.aggregator} on {card.recipe.encoder}. {rule}"
    yield Section(model.name or "Calls", text, table.dropna(axis="columns", how="all") if len(table) else None)
    pictures = [
        Linked(model.path(path), f"{path.partition('/')[2].rpartition('.')[0]}: {caption}")
        for row in table.to_dict("records")
        for path in answers.found[model.name][row["sample_id"]]["pictures"]
        if (caption := {"png": describe(row), "jpg": "top tiles"}.get(path.rpartition(".")[2]))
    ]
    if pictures:
        yield Section("Heatmaps", ATTENTION, pictures=pictures, level=3)
