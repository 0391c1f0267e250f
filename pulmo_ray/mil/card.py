"""model.json: what a model is, and what it was fitted on. Reading and checking it needs no torch."""

import hashlib
import json
from typing import Any, Literal

from pulmo_ray.base import storage
from pulmo_ray.base.documents import require_format
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import Recipe, Record
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.mil.registry import AGGREGATORS

FORMAT = 1


class Architecture(Record):
    aggregator: str
    settings: dict[str, Any]
    width: int
    outputs: int
    task: Literal["classification", "survival"]


class ModelCard(Architecture):
    """`weights` holds the SHA-256 of each fold's file, and `labelling` the options that made bags of the table.

    `patients` (hashed with `salt`) and `fingerprints` each give the folds that were fitted on them. `table` has
    hashes of the label table's path and content, by which the cohort is known again.
    """

    format: int = FORMAT
    classes: tuple[str, ...]
    positive: str | None
    recipe: Recipe
    weights: list[str]
    encoder_folder: str | None = None
    labelling: dict[str, Any] = {}  # noqa: RUF012
    thresholds: dict[str, float] = {}  # noqa: RUF012
    ppv: float | None = None
    triage: dict[str, float] = {}  # noqa: RUF012
    cohort: str = ""
    table: tuple[str, ...] = ()
    transductive: bool = False
    salt: str = ""
    patients: dict[str, list[int]] = {}  # noqa: RUF012
    fingerprints: dict[str, list[int]] = {}  # noqa: RUF012


def hash_patient(salt: str, patient: str) -> str:
    return hashlib.sha256(f"{salt}:{fold_spelling(patient)}".encode()).hexdigest()[:32]


def table_marks(url: str) -> tuple[str, ...]:
    return tuple(hashlib.sha256(data).hexdigest() for data in (storage.identity(url).encode(), storage.read(url)))


def write_folder(folder: str, files: list[bytes], **facts: Any) -> None:
    """The card goes last, and vouches for the folds' files."""
    for fold, data in enumerate(files):
        storage.write(storage.join(folder, f"fold_{fold}.safetensors"), data)
    card = ModelCard(weights=[hashlib.sha256(data).hexdigest() for data in files], **facts)
    storage.write(storage.join(folder, "model.json"), card.model_dump_json(indent=1).encode())
    fold = len(files)
    while storage.stat(stale := storage.join(folder, f"fold_{fold}.safetensors")):
        storage.delete(stale)
        fold += 1


def read_folder(folder: str) -> tuple[ModelCard, list[bytes]]:
    try:
        facts = json.loads(storage.read(url := storage.join(folder, "model.json")))
        require_format(facts["format"], FORMAT, url)
        card, files = ModelCard(**facts), []
        named = {card.positive, *card.triage} - {None}
        if card.aggregator not in AGGREGATORS or not card.weights or not named <= set(card.classes):
            raise ValueError("its fields do not agree")
        if card.task == "classification" and len(card.classes) != card.outputs:
            raise ValueError("it has the wrong number of classes")
        for fold, digest in enumerate(card.weights):
            files.append(storage.read(url := storage.join(folder, f"fold_{fold}.safetensors")))
            if hashlib.sha256(files[-1]).hexdigest() != digest:
                raise ValueError("it is not the file that was written")
    except FileNotFoundError:
        raise InputError(f"{url}: no such file. Give the model folder of a finished run.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{url} is damaged ({str(error).splitlines()[0]}). Copy it again, or train again.") from error
    return card, files
