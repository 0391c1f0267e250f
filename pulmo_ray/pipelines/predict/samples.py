"""The bags that a model is asked about. With labels, none may be of a patient whom it has seen."""

from collections.abc import Iterable

import pandas as pd

from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.patients import barcodes
from pulmo_ray.base.predictions import class_index
from pulmo_ray.cohort.cohort import read_samples
from pulmo_ray.cohort.exposure import TRANSDUCTIVE, is_transductive
from pulmo_ray.cohort.labels import read_clinical
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.mil.card import hash_patient, table_marks
from pulmo_ray.pipelines.predict.models import Frozen
from pulmo_ray.pipelines.predict.supply import Supply


def single_slides(slide_ids: Iterable[str]) -> pd.DataFrame:
    ids = pd.Series(sorted(slide_ids), dtype=str)
    return pd.DataFrame({"sample_id": ids, "patient_id": barcodes(ids), "slides": [(name,) for name in ids]})


def _labelling(model: Frozen, config: PredictConfig) -> PredictConfig:
    """The options of training, under those that are given now."""
    carried = {name: value for name, value in model.card.labelling.items() if name not in config.model_fields_set}
    if config.event or config.censored:
        carried = {name: value for name, value in carried.items() if name not in ("event", "censored")}
    if columns := carried.keys() & {"patient_col", "slide_col"}:  # Another hospital's table may lack them.
        table = read_clinical(config.labels or "", config, *(carried[name] for name in columns))
        carried = {name: value for name, value in carried.items() if name not in columns or table.find(value)}
    options = config.model_copy(update=carried)
    needed, unfit = ("time", "target") if model.card.task == "survival" else ("target", "time")
    if getattr(config, unfit) or not getattr(options, needed):
        raise InputError(f"{model.url} is a model of {model.card.task}. Name the outcome's column with --{needed}.")
    return options


def labelled(model: Frozen, config: PredictConfig, supply: Supply) -> tuple[pd.DataFrame, list[str]]:
    """Samples with their outcomes, and notes. Before extraction, a slide's id stands in for its fingerprint."""
    options, card = _labelling(model, config), model.card
    as_trained = options.classes == card.labelling.get("classes")
    _, samples, matched = read_samples(options, supply.fingerprints, may_lack_classes=as_trained)
    if card.classes:
        where = f"{config.labels} has a label that {model.url} does not know (merge or drop it with --classes)"
        samples["label"] = samples["label"].map(
            {name: card.classes[class_index(card.classes, name, where)] for name in samples["label"].unique()}
        )
    notes = matched.notes + _require_new(samples, model, config, supply)
    is_exposed = is_transductive(samples, options, supply.fingerprints, supply.seen, card.recipe.encoder)
    return samples, notes + [TRANSDUCTIVE] * is_exposed


def _require_new(samples: pd.DataFrame, model: Frozen, config: PredictConfig, supply: Supply) -> list[str]:
    assert config.labels
    card, patients = model.card, samples["patient_id"].drop_duplicates()
    has_same_id = patients.map(
        lambda name: bool(model.folds.keys() & card.patients.get(hash_patient(card.salt, name), ()))
    )
    is_same_table = bool({*table_marks(config.labels)} & {*card.table})
    is_same_cohort = config.cohort == card.cohort if config.cohort else is_same_table
    slides = [s for names in samples["slides"] for s in names]
    reasons = {
        "slides, by their content": [
            s for s in slides if model.folds.keys() & card.fingerprints.get(supply.fingerprints[s], ())
        ],
        "patients, by TCGA barcode": patients[has_same_id & barcodes(patients).notna()],
        f"patients, by their ids in the cohort '{card.cohort}'": patients[has_same_id & is_same_cohort],
    }
    for reason, names in reasons.items():
        if len(names):
            raise InputError(
                f"{model.url} was trained on {len(names):,} of these {reason}: {some(names, 3)}. Its score on them "
                f"would be too high. Leave them out with --where{'; or give another --cohort' * ('cohort' in reason)}."
            )
    if has_same_id.any() and (is_same_table or not config.cohort):
        why = "--cohort" if config.cohort else "The table"
        return [
            f"{has_same_id.sum():,} patient ids are also those of training patients. {why} is another, so they are "
            f"taken as other people. If they are not, give --cohort {card.cohort}."
        ]
    return []
