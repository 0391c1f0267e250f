"""From cached predictions to a prediction's tables and page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import format_list, pluralize
from pulmo_ray.base.outcome import Outcome, failures_of, summary
from pulmo_ray.evaluation.metrics import headline_table, lead_text
from pulmo_ray.evaluation.staging import STAGES, stage_patients, staging_text
from pulmo_ray.features.bag_list import BAG_LIST, bag_list_file
from pulmo_ray.inference.cache import CachedPrediction, PredictionCache
from pulmo_ray.inference.fusion import columns_of, covariates_of, fused
from pulmo_ray.inference.models import TrainedModel
from pulmo_ray.mil.familiarity import LEAST_PATIENTS
from pulmo_ray.report.page import ATTENTION, Linked, Section, write_page
from pulmo_ray.stats.decisions import REVIEW
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler

_STAGES = ["tissue", "read", "encode", "predict", "heatmap"]
_PRINTED = 5


def _decided(
    model: TrainedModel, rows: pd.DataFrame, answers: Sequence[Any], sizes: Sequence[float | None]
) -> Predictions:
    outputs, task, focus_mm = np.array(answers, float), model.task, np.array(sizes, float)
    if model.fusions and len(rows):
        covariates = covariates_of(rows, model.fusions)
        outputs = np.mean([fused(task, fusion, outputs, covariates) for fusion in model.fusions], axis=0)
    found = task.with_outputs(task.truth(rows), outputs)
    return task.decide(task.with_foci(found, focus_mm) if np.isfinite(focus_mm).any() else found, model.rule)


def answer_table(
    model: TrainedModel,
    rows: pd.DataFrame,
    outputs: Sequence[Any],
    focus_mm: Sequence[float | None],
    distances: Sequence[float | None],
) -> pd.DataFrame:
    """Make the rows of predictions.csv, from what the model gave for each sample."""
    found = _decided(model, rows, outputs, focus_mm)
    unknown = [name for name in ("fold", *model.task.columns) if name not in rows]
    table = model.task.prediction_table(found, model.rule, has_triage=bool(model.card.ppv)).drop(columns=unknown)
    if model.reference:
        table = table.assign(unfamiliar=np.array(distances, float) > 1, distance=np.array(distances, float))
        if "triage" in table:
            table.loc[table["unfamiliar"], "triage"] = REVIEW
    return table


def _answered(
    model: TrainedModel, samples: pd.DataFrame, cache: PredictionCache
) -> tuple[pd.DataFrame, list[CachedPrediction]]:
    found = cache.found[model.name]
    rows = samples[samples["sample_id"].isin(found)]
    return rows, [found[sample] for sample in rows["sample_id"]]


def predictions_of(model: TrainedModel, samples: pd.DataFrame, cache: PredictionCache) -> Predictions:
    """Return the samples that have an answer, with the model's calls."""
    rows, answers = _answered(model, samples, cache)
    return _decided(model, rows, [own.outputs for own in answers], [own.focus_mm for own in answers])


def prediction_table(model: TrainedModel, samples: pd.DataFrame, cache: PredictionCache) -> pd.DataFrame:
    rows, answers = _answered(model, samples, cache)
    return answer_table(
        model, rows, *([getattr(own, name) for own in answers] for name in ("outputs", "focus_mm", "distance"))
    )


def describe_row(model: TrainedModel, row: Mapping[str, Any]) -> str:
    return model.task.describe_row(row) + (", but is unlike the training data" if row.get("unfamiliar") else "")


def familiarity_notes(model: TrainedModel, table: pd.DataFrame) -> list[str]:
    if not model.reference:
        return [
            f"{model.url} has no record of what its training slides were like, so slides unlike them are not marked. "
            f"Models get one when they are trained, on {LEAST_PATIENTS} patients or more."
        ]
    marked = table[table["unfamiliar"]].sort_values("distance", ascending=False)["sample_id"]
    if marked.empty:
        return []
    return [
        f"{len(marked):,} of {pluralize(len(table), 'sample')} {'is' if len(marked) == 1 else 'are'} unlike the "
        f"training data, so do not rely on their predictions: {format_list(marked)}. Check the organ, stain, focus "
        "and scanner."
    ]


def slide_states(cache: PredictionCache) -> pd.DataFrame:
    """What became of each slide. Under several recipes, the worst."""
    rows: dict[str, tuple[str, int | None, str]] = {}
    for index in cache.indexes.values():
        rows |= {name: ("done", None, "") for name in index.files if name not in rows}
        for name, entry in index.entries.items():
            if rows.get(name, ("done",))[0] == "done":
                tiles = entry.shard.tiles if entry.shard and entry.status == "done" else 0
                rows[name] = (entry.status, tiles, entry.reason)
    rows |= {name: ("failed", None, reason) for name, reason in cache.failures.items()}
    table = pd.DataFrame(
        [(name, *rows[name]) for name in sorted(rows)], columns=["slide_id", "status", "tiles", "reason"]
    )
    return table.astype({"tiles": "Int64"})


def write_predictions(cache: PredictionCache, samples: dict[str, pd.DataFrame], notes: list[str]) -> Outcome:
    """Write the tables and the page. Remarks on unfamiliar slides are added to `notes`."""
    output, slides = cache.output, slide_states(cache)
    cache.keep_only(samples)
    tables = {name: prediction_table(model, samples[name], cache) for name, model in cache.models.items()}
    for name, table in tables.items():
        model, index = cache.models[name], cache.indexes[name]
        output.write_csv(model.path("predictions.csv"), table)
        folder = output.path(model.name).rstrip("/")
        listed = bag_list_file(folder, samples[name], index.store, index.encoder, model.url, cache.config.fold)
        output.write(model.path(BAG_LIST), listed)
    seconds = pd.DataFrame([cache.seconds.get(name, {}) for name in slides["slide_id"]], columns=_STAGES, dtype=float)
    timings = slides[["slide_id", "tiles"]].join(seconds.assign(total=seconds.sum(axis=1)).round(3))
    output.write_csv("timings.csv", timings[slides["status"] == "done"])
    output.write_csv("slides.csv", slides)

    unanswered = slides[slides["status"] != "done"]
    empty = slides[slides["status"] == "empty"]
    for name, model in cache.models.items():
        notes += familiarity_notes(model, tables[name])
    notes = [
        *dict.fromkeys(notes),
        *(f"No prediction for {format_list(rows['slide_id'])}: {why}." for why, rows in empty.groupby("reason")),
    ]
    lead = []
    for name, model in cache.models.items():
        lead.append(_tally(model, tables[name]))
        found, is_labelled = predictions_of(model, samples[name], cache), model.task.columns[0] in samples[name]
        if is_labelled and len(found):
            lead += lead_text(found, headline_table(found, Resampler(), folds=1))
        if cache.config.stage and len(found):
            stages = stage_patients(found, cache.config, is_labelled)
            output.write_csv(model.path(STAGES), stages)
            lead += staging_text(stages)
        notes += model.task.rule_notes(model.rule, model.url)
    sections = (
        [Section("Slides without a prediction", table=unanswered.drop(columns="tiles"))] if len(unanswered) else []
    )
    sections += [part for name, table in tables.items() for part in _sections(cache.models[name], table, cache)]
    page = write_page(output, "Predictions", lead, notes, sections)
    output.delete_stale()
    listing = output.path(("<model>/" if len(tables) > 1 else "") + "predictions.csv")
    table = (
        tables[""] if "" in tables else pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)
    )
    return Outcome(summary(lead + notes, predictions=listing, report=page), table, failures_of(slides))


def _tally(model: TrainedModel, table: pd.DataFrame) -> str:
    if 0 < len(table) <= _PRINTED:
        text = "; ".join(
            f"{row['sample_id']} {'is called' if row.get('call') else 'has'} {describe_row(model, row)}"
            for row in table.to_dict("records")
        )
    else:
        calls = table["call"].value_counts().items() if "call" in table else ()
        text = "".join([pluralize(len(table), "prediction"), *(f"; {count:,} {call}" for call, count in calls)])
    return f"{model.name}: {text}." if model.name else f"{text}."


def _sections(model: TrainedModel, table: pd.DataFrame, cache: PredictionCache) -> Iterator[Section]:
    card = model.card
    folds = f"fold {min(model.folds)} alone" if len(model.folds) < len(card.weights) else "averaged over its folds"
    thresholds = model.rule.thresholds
    if card.positive in thresholds and len(card.classes) == 2:
        thresholds = {card.positive: thresholds[card.positive]}
    cuts = ", ".join(f"{name} from {value:.3g}" for name, value in thresholds.items())
    rule = f"Thresholds, fixed in training: {cuts}." if cuts else "It has no thresholds."
    clinical = f", with {format_list(columns_of(card.fusions), 10)}" if card.fusions else ""
    text = f"The model is {card.aggregator} on {card.recipe.encoder}{clinical}, {folds}. {rule}"
    yield Section(model.name or "Calls", text, table.dropna(axis="columns", how="all") if len(table) else None)
    pictures = [
        Linked(model.path(path), f"{path.partition('/')[2].rpartition('.')[0]}: {caption}")
        for row in table.to_dict("records")
        for path in cache.found[model.name][row["sample_id"]].pictures
        if (caption := {"png": describe_row(model, row), "jpg": "top tiles"}.get(path.rpartition(".")[2]))
    ]
    if pictures:
        yield Section("Heatmaps", ATTENTION, pictures=pictures, level=3)
