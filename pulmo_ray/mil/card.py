"""model.json: what a model is, and what it was fitted on. Reading and checking it needs no torch."""

import hashlib
from typing import Any, Self

from pydantic import ValidationError, model_validator

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Document, Format
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.plug_ins import is_plug_in
from pulmo_ray.base.records import DecisionRule, Fusion, Recipe, Record
from pulmo_ray.mil.registry import AGGREGATORS, aggregator_spec, code_of
from pulmo_ray.stats.predictions import class_order
from pulmo_ray.tasks.registry import TASKS, AnyTask

CARD, REFERENCE = "model.json", "reference.safetensors"


def _from_version_1(card: Document) -> Document:
    """Version 1 has no checksum, and one set of thresholds for the ensemble and for every fold."""
    del card["table"]
    if card["patients"] and card["classes"] != sorted(card["classes"], key=class_order):
        raise ValueError("its classes are not in the order of the model's outputs")
    thresholds = TASKS[card["task"]].thresholds_of_version_1(card["thresholds"], len(card["weights"]))
    return card | {"thresholds": thresholds}


FORMAT = Format(2, migrations={1: _from_version_1}, checksum_since=2)


class Architecture(Record):
    """All that is needed to build a model. `task` is the kind of task, and `width` that of a tile's features."""

    aggregator: str
    settings: dict[str, Any]
    width: int
    outputs: int
    task: str
    classes: tuple[str, ...] = ()
    positive: str | None = None
    # Other people's code for the aggregator. It travels to workers with this record, and is never stored.
    _code: bytes | None = None

    @staticmethod
    def of(task: AnyTask, aggregator: str, settings: dict[str, Any], width: int) -> "Architecture":
        facts: dict[str, Any] = {"task": task.kind, "classes": task.classes, "positive": task.positive}
        return Architecture(
            aggregator=aggregator, settings=settings, width=width, outputs=task.logits, **facts
        ).with_code()

    def with_code(self) -> Self:
        """Take along any code that the aggregator needs. That is refused unless the user has asked for it."""
        self._code = code_of(self.aggregator)
        return self

    @property
    def code(self) -> bytes | None:
        return self._code

    def make_task(self) -> AnyTask:
        return TASKS[self.task](self.classes, self.positive)


class ModelCard(Architecture, DecisionRule):
    """A trained model. Its own decision rule is that of the folds' mean.

    Attributes:
        weights: The SHA-256 of each fold's file.
        labelling: The options that made bags of the table.
        fold_rules: Each fold's decision rule, where they differ from the ensemble's.
        fusions: For a model that also takes clinical data, how each fold adds that to the images.
        reference: The SHA-256 of the file by which slides unlike the training data are known, if there is one.
        patients: For each hash of a patient's id, made with `salt`, the folds that were fitted on them.
        fingerprints: The same for each hash of a slide's file or features.
    """

    recipe: Recipe
    weights: list[str]
    encoder_folder: str | None = None
    labelling: dict[str, Any] = {}  # noqa: RUF012
    ppv: float | None = None
    fold_rules: list[DecisionRule] = []  # noqa: RUF012
    fusions: list[Fusion] = []  # noqa: RUF012
    reference: str | None = None
    cohort: str = ""
    transductive: bool = False
    salt: str = ""
    patients: dict[str, list[int]] = {}  # noqa: RUF012
    fingerprints: dict[str, list[int]] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.aggregator not in AGGREGATORS and not is_plug_in(self.aggregator):
            raise ValueError(f"there is no aggregator '{self.aggregator}'")
        aggregator_spec(self.aggregator).settings(**self.settings)
        if not self.weights or not {len(self.fold_rules), len(self.fusions)} <= {0, len(self.weights)}:
            raise ValueError("it has the wrong number of folds")
        if self.task not in TASKS:
            raise ValueError(f"there is no kind of task '{self.task}'")
        if self.make_task().logits != self.outputs or len(set(self.classes)) != len(self.classes):
            raise ValueError("it has the wrong number of classes")
        self.make_task().check_rule(self)
        return self

    def rule_of(self, fold: int | None) -> DecisionRule:
        """The decision rule of one fold's model, or of the mean of all."""
        return self if fold is None or not self.fold_rules else self.fold_rules[fold]


def fold_file(fold: int) -> str:
    return f"fold_{fold}.safetensors"


def delete_folds_from(folder: str, fold: int) -> None:
    """Delete the files that an earlier run with more folds left."""
    while storage.stat(stale := storage.join(folder, fold_file(fold))):
        storage.delete(stale)
        fold += 1


def delete_model(folder: str) -> None:
    """Delete a model's own files, if the folder has one."""
    if card := find_card(folder):
        if card.reference:
            storage.delete(storage.join(folder, REFERENCE))
        storage.delete(storage.join(folder, CARD))
        delete_folds_from(folder, 0)
        storage.remove_empty_folders(folder, below=storage.parent(folder))


def write_folder(folder: str, files: list[bytes], reference: bytes | None = None, **facts: Any) -> ModelCard:
    """The card goes last, and vouches for the folds' files."""
    if reference:
        storage.write(storage.join(folder, REFERENCE), reference)
        facts["reference"] = hashlib.sha256(reference).hexdigest()
    card = ModelCard(weights=[hashlib.sha256(data).hexdigest() for data in files], **facts)
    for fold, data in enumerate(files):
        storage.write(storage.join(folder, fold_file(fold)), data)
    storage.write(storage.join(folder, CARD), FORMAT.encode(card.model_dump(mode="json"), indent=1))
    delete_folds_from(folder, len(files))
    return card


def _damaged(url: str, cause: str) -> InputError:
    return InputError(f"{url} is damaged ({cause}). Copy it again, or train again.")


def _read(url: str) -> bytes:
    try:
        return storage.read(url)
    except FileNotFoundError:
        raise InputError(f"{url}: no such file. Give the model folder of a finished run.") from None


def _read_card(url: str) -> ModelCard:
    return ModelCard(**FORMAT.decode(_read(url), url))


def find_card(folder: str) -> ModelCard | None:
    """Read the card in a folder, if it has a sound one."""
    try:
        return _read_card(url) if storage.stat(url := storage.join(folder, CARD)) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def read_folder(folder: str) -> tuple[ModelCard, list[bytes]]:
    """Read a model's card, and the content of each fold's file."""
    url = storage.join(folder, CARD)
    try:
        card = _read_card(url)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise _damaged(url, f"{field}: {problem['msg']}" if field else problem["msg"]) from error
    except KeyError as error:
        raise _damaged(url, f"it lacks {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise _damaged(url, str(error)) from error
    return card, [_read_vouched(storage.join(folder, fold_file(n)), digest) for n, digest in enumerate(card.weights)]


def read_reference(folder: str, card: ModelCard) -> bytes | None:
    return _read_vouched(storage.join(folder, REFERENCE), card.reference) if card.reference else None


def _read_vouched(url: str, digest: str) -> bytes:
    if hashlib.sha256(data := _read(url)).hexdigest() != digest:
        raise _damaged(url, "it is not the file that was written")
    return data
