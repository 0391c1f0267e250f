"""The bags that a model is asked about. With labels, none may be of a patient whom it has seen."""

from collections.abc import Iterable

import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.patients import barcodes
from pulmo_ray.base.spelling import lacks_result
from pulmo_ray.cohort.cohort import read_samples
from pulmo_ray.cohort.exposure import TRANSDUCTIVE, is_transductive, public_pretraining_notes
from pulmo_ray.cohort.labels import read_clinical
from pulmo_ray.cohort.overlap import contents_of, find_overlap
from pulmo_ray.config.cohort import OUTCOME_OPTIONS
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.inference.feature_index import FeatureIndex
from pulmo_ray.inference.fusion import columns_of, with_covariates
from pulmo_ray.inference.models import TrainedModel
from pulmo_ray.tasks.registry import kind_of_options


def single_slides(slide_ids: Iterable[str]) -> pd.DataFrame:
    ids = pd.Series(sorted(slide_ids), dtype=str)
    return pd.DataFrame({"sample_id": ids, "patient_id": barcodes(ids), "slides": [(name,) for name in ids]})


def _labelling(model: TrainedModel, config: PredictConfig) -> PredictConfig:
    """The options of training, under those that are given now."""
    carried = {name: value for name, value in model.card.labelling.items() if name not in config.model_fields_set}
    if config.event or config.censored:
        carried = {name: value for name, value in carried.items() if name not in ("event", "censored")}
    options = config.model_copy(update=carried)
    table = read_clinical(config.labels or "", options, *options.outcome_columns, *columns_of(model.fusions))
    for name in carried.keys() & {
        "patient_col",
        "slide_col",
        *(["start"] if config.time else []),
    }:  # Another hospital's table may lack them.
        if not table.find(carried[name]):
            del carried[name]
    # A table may be given only for its covariates or its patients, or have only some of a panel's targets.
    if (model.fusions or model.name or config.stage) and not config.outcome:
        column = table.find(options.outcome or "")
        if column is None or lacks_result(table.cells[column]).all():
            return config.model_copy(update={name: carried[name] for name in carried.keys() - set(OUTCOME_OPTIONS)})
    options = config.model_copy(update=carried)
    kind, needed = kind_of_options(options), model.task.option
    if not kind or kind.kind != model.task.kind or (options.target and options.time):
        raise InputError(f"{model.url} is a model of {model.card.task}. Name the outcome's column with --{needed}.")
    return options


def labelled(model: TrainedModel, config: PredictConfig, index: FeatureIndex) -> tuple[pd.DataFrame, list[str]]:
    """Samples with their outcomes, and notes. Before extraction, a slide's id stands in for its content."""
    options, card = _labelling(model, config), model.card
    as_trained = options.classes == card.labelling.get("classes")
    if model.task.is_of_the_patient:
        options = options.model_copy(update={"bag": "patient"})
    table, samples, matched = read_samples(options, index.contents, *columns_of(model.fusions), is_external=as_trained)
    if model.fusions:
        samples = with_covariates(samples, table, model.fusions, matched.notes)
    if not options.outcome:
        return samples, [*matched.notes, f"{config.labels} has no outcomes for {model.url}, so it is not scored."]
    where = f"{config.labels} has a label that {model.url} does not know (merge or drop it with --classes)"
    samples = model.task.adopt(samples, where)
    _require_new(samples, model, config, index)
    notes = matched.notes + public_pretraining_notes(samples, card.recipe.encoder, index.archives)
    if is_transductive(samples, options, index.contents, index.seen, card.recipe.encoder):
        notes.append(TRANSDUCTIVE)
    return samples, notes


def _require_new(samples: pd.DataFrame, model: TrainedModel, config: PredictConfig, index: FeatureIndex) -> None:
    overlap = find_overlap(model.roster, samples["patient_id"], contents_of(samples, index.contents))
    if shared := overlap.describe(ids_coincide=config.cohort not in (None, model.card.cohort)):
        remedy = "Leave them out with --where."
        if not overlap.is_certain:
            remedy += " If they are other people whose ids merely coincide, name their cohort with --cohort."
        raise InputError(f"{model.url} was trained on {shared}. Its score on them would be too high. {remedy}")
