"""From the folds' fits to a model that can be used on new slides."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pulmo_ray.base.manifest import Output
from pulmo_ray.base.records import Fusion
from pulmo_ray.base.threads import map_ahead
from pulmo_ray.cohort.overlap import patient_marks
from pulmo_ray.config.cohort import OUTCOME_OPTIONS
from pulmo_ray.config.train import SweepConfig, TaskOptions
from pulmo_ray.crossval.baselines import Baselines
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.outputs import Outputs, decision_rules, out_of_fold
from pulmo_ray.crossval.plan import HELD_OUT
from pulmo_ray.crossval.reporting import NOT_EXTERNAL
from pulmo_ray.evaluation.metrics import cautions, headline_table, lead_text
from pulmo_ray.features.bag_list import BAG_LIST, bag_list_file
from pulmo_ray.mil.card import delete_model, find_card, write_folder
from pulmo_ray.mil.card_text import CARD_TEXT, card_text
from pulmo_ray.mil.checkpoint import FoldCheckpoint
from pulmo_ray.mil.familiarity import LEAST_PATIENTS, MOST_BAGS, fit_reference
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, stack_groups

IMAGES_MODEL = "model_of_images"
_LABELLING = {*OUTCOME_OPTIONS, "sample_type", "bag", "patient_col", "slide_col"}


def _seen_in_fitting(configuration: Configuration) -> dict[str, Any]:
    """The card's record of the patients and slides that each fold was fitted on."""
    samples, splits = configuration.data.cohort.samples, configuration.data.cohort.splits
    fitted = splits[splits["role"] != "test"].groupby("sample")["fold"].agg(set)
    patients: dict[str, set[int]] = defaultdict(set)
    fingerprints: dict[str, set[int]] = defaultdict(set)
    for sample, folds in fitted.items():
        for slide in samples["slides"][sample]:
            for fingerprint in configuration.features.contents[slide]:
                fingerprints[fingerprint] |= folds
    salt = hashlib.sha256("".join(sorted(fingerprints)).encode()).hexdigest()[:16]
    for sample, folds in fitted.items():
        for mark in patient_marks(salt, samples["patient_id"][sample]):
            patients[mark] |= folds
    return {
        "salt": salt,
        "patients": {mark: sorted(patients[mark]) for mark in sorted(patients)},
        "fingerprints": {name: sorted(fingerprints[name]) for name in sorted(fingerprints)},
    }


def model_folders(config: TaskOptions) -> list[str]:
    return ["model", IMAGES_MODEL] if config.fuse else ["model"]


def ensemble_files(config: TaskOptions) -> list[str]:
    return [BAG_LIST, *(f"{folder}/{CARD_TEXT}" for folder in model_folders(config))]


def _reference_of(configuration: Configuration) -> bytes | None:
    """Fit what the training bags are like, on an even sample of them."""
    data = configuration.data
    fitted = np.unique(np.concatenate([data.rows(fold, HELD_OUT) for fold in range(data.folds)]))
    rows = fitted[np.unique(np.linspace(0, len(fitted) - 1, MOST_BAGS).astype(int))]
    patient = np.unique(data.truth.cluster[rows], return_inverse=True)[1]
    if patient.max() + 1 < LEAST_PATIENTS:
        return None
    return fit_reference(map_ahead(configuration.features.bags, rows.tolist()), patient).to_bytes()


def write_ensemble(
    configuration: Configuration, fits: list[FoldCheckpoint], baselines: Baselines, config: TaskOptions, output: Output
) -> list[str]:
    """Write model/, and return notes on it. Beside a fused model goes that of the images alone."""
    samples, model = configuration.data.cohort.samples, output.path("model")
    output.write(BAG_LIST, bag_list_file(output.url, samples, config.store, configuration.encoder, model))
    images = [fit.outputs for fit in fits]
    write = partial(_write_model, configuration, fits, _reference_of(configuration), config, output)
    if not config.fuse:
        if (earlier := find_card(output.path("model"))) and earlier.fusions:
            delete_model(output.path(IMAGES_MODEL))
        return write("model", images, [])
    write(IMAGES_MODEL, images, [])
    return write("model", baselines.combined(images), baselines.fusions(images))


def _write_model(
    configuration: Configuration,
    fits: list[FoldCheckpoint],
    reference: bytes | None,
    config: TaskOptions,
    output: Output,
    folder: str,
    outputs: Sequence[Outputs],
    fusions: list[Fusion],
) -> list[str]:
    data = configuration.data
    rule, fold_rules = decision_rules(data, outputs, config.ppv)
    card = write_folder(
        output.path(folder),
        [fit.model_file() for fit in fits],
        reference,
        **configuration.architecture.model_dump(),
        **rule.model_dump(),
        **_seen_in_fitting(configuration),
        fold_rules=fold_rules,
        fusions=fusions,
        recipe=configuration.features.recipe,
        encoder_folder=configuration.features.folder,
        labelling=config.model_dump(include=_LABELLING, exclude_defaults=True),
        ppv=config.ppv,
        cohort=config.cohort,
        transductive=configuration.features.transductive,
    )
    tested = out_of_fold(data, outputs)
    scores = stack_groups({ALL: headline_table(tested, Resampler(seed=config.seed), tested.folds)})
    performance = [*lead_text(tested, scores), "Each patient was scored by one fold's model, which had not seen them."]
    limits = [NOT_EXTERNAL, *cautions(tested, scores)]
    if isinstance(config, SweepConfig):
        limits.append("This model led a sweep, so its own score may be too high. Report that of the sweep.")
    output.write(f"{folder}/{CARD_TEXT}", card_text(card, data.description, performance, limits))
    unmet = [name for name in data.task.classes if config.ppv and name not in rule.triage]
    return [
        f"The validation rows cannot show a PPV of {config.ppv:g} for {name}, so none is cleared." for name in unmet
    ]
