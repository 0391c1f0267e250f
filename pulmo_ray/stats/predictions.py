"""A model's predictions beside the truth."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.same_patient import patient_groups
from pulmo_ray.base.spelling import fold_spelling
from pulmo_ray.stats.positive_words import leaning

MAX_ROWS, MAX_CLASSES, MAX_FOLDS = 1_000_000, 200, 10_000
OVERALL = "overall"
RISK_GROUPS = ("low risk", "high risk")
# Joins the classes in a table's `order` column.
BELOW = " < "


@dataclass(frozen=True)
class Predictions:
    """Rows are sorted by `sample`, so that no result depends on their order in a file. `fold` counts from 0."""

    sample: np.ndarray
    patient: np.ndarray
    fold: np.ndarray

    def __len__(self) -> int:
        return len(self.sample)

    @cached_property
    def cluster(self) -> np.ndarray:
        """The unit of resampling, as a number from 0: the patient, with any other ids that may be theirs."""
        return patient_groups(self.patient)

    @property
    def patients(self) -> int:
        return len(set(self.patient))

    @property
    def has_independent_rows(self) -> bool:
        return int(self.cluster.max()) + 1 == len(self)

    def pooled(self) -> Self:
        """The same rows, as if one model had scored them all."""
        return replace(self, fold=np.zeros(len(self), int))

    @property
    def folds(self) -> int:
        return len(np.unique(self.fold))

    def rows(self, keep: np.ndarray) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: value[keep] for name, value in values.items() if isinstance(value, np.ndarray)})

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame({"sample_id": self.sample, "patient_id": self.patient, "fold": self.fold})


@dataclass(frozen=True)
class Classified(Predictions):
    """Predictions of classes.

    Attributes:
        label: [N], an index into `classes`.
        probability: [N, C].
        positive: The class whose sensitivity and PPV are the headline, where there are two.
        call: [N], the class that the model's decision rule gave. Without it, the likeliest class is called.
        threshold: [N], the probability of the positive class from which it was called.
        focus_mm: [N], the length of the largest focus of tumour, from a model that measures it.
    """

    classes: tuple[str, ...]
    label: np.ndarray
    probability: np.ndarray
    positive: str | None = None
    call: np.ndarray | None = None
    threshold: np.ndarray | None = None
    focus_mm: np.ndarray | None = None

    @property
    def positive_index(self) -> int | None:
        """The positive class of two; None for more."""
        if len(self.classes) != 2:
            return None
        return self.classes.index(positive_class(self.classes, self.positive))

    @property
    def called(self) -> np.ndarray:
        """Each row's call [N], as an index into `classes`."""
        return likeliest(self.classes, self.probability) if self.call is None else self.call

    @property
    def truth(self) -> np.ndarray:
        """Each row's class, as bool [N, C]."""
        return self.label[:, None] == np.arange(len(self.classes))

    def frame(self) -> pd.DataFrame:
        columns = {f"prob_{name}": self.probability[:, index] for index, name in enumerate(self.classes)}
        names = np.array(self.classes, object)
        table = super().frame().assign(label=names[self.label], **columns)
        if self.call is not None:
            table["call"] = names[self.call]
        if self.positive:
            table["positive"] = self.positive
        if self.threshold is not None:
            table["threshold"] = self.threshold
        if self.focus_mm is not None:
            table["focus_mm"] = self.focus_mm
        return table


@dataclass(frozen=True)
class Graded(Classified):
    """Predictions of `classes` that run from lowest to highest."""

    def frame(self) -> pd.DataFrame:
        return super().frame().assign(order=BELOW.join(self.classes))


@dataclass(frozen=True)
class Measured(Predictions):
    """Predictions of a number."""

    label: np.ndarray
    prediction: np.ndarray

    def frame(self) -> pd.DataFrame:
        return super().frame().assign(label=self.label, prediction=self.prediction)


@dataclass(frozen=True)
class Survival(Predictions):
    """A higher `risk` predicts an earlier event. `call` [N] is whether the model's decision rule gave high risk.

    `probability` [N] is that of an event by the time `horizon`. Hazard ratios are adjusted for any `covariates` [N, D].
    """

    time: np.ndarray
    event: np.ndarray
    risk: np.ndarray
    call: np.ndarray | None = None
    horizon: float | None = None
    probability: np.ndarray | None = None
    covariates: np.ndarray | None = None

    def frame(self) -> pd.DataFrame:
        table = super().frame().assign(time=self.time, event=self.event.astype(int), risk=self.risk)
        if self.call is not None:
            table["call"] = np.array(RISK_GROUPS, object)[self.call.astype(int)]
        if self.probability is not None:
            table = table.assign(horizon=self.horizon, event_probability=self.probability)
        return table


P = TypeVar("P", bound=Predictions)


def concatenate(parts: Sequence[P]) -> P:
    """Join the rows of predictions of one task. A column that any part lacks is left out."""
    columns = {field.name: [getattr(part, field.name) for part in parts] for field in fields(parts[0])}
    joined: dict[str, Any] = {}
    for name, values in columns.items():
        if isinstance(values[0], np.ndarray):
            joined[name] = None if any(value is None for value in values) else np.concatenate(values)
    return replace(parts[0], **joined)


def likeliest(classes: tuple[str, ...], probability: np.ndarray) -> np.ndarray:
    """Each row's most probable class. A tie goes to the first by name."""
    by_name = np.argsort([name.casefold() for name in classes])
    return by_name[probability[:, by_name].argmax(axis=1)]


def class_order(name: str) -> tuple[int, str]:
    """The key that sorts a trained model's classes: whole numbers by size, and then names."""
    return len(name) if name.isdigit() else 99, name.casefold()


def class_index(classes: tuple[str, ...], name: str, where: str) -> int:
    """The class that the user means by `name`."""
    keys = [fold_spelling(known) for known in classes]
    if fold_spelling(name) not in keys:
        raise InputError(f"{where}: there is no class '{name}'. {suggest(name, classes)}")
    return keys.index(fold_spelling(name))


def positive_class(classes: tuple[str, ...], named: str | None) -> str | None:
    """The class that is `named`. Or else, of two, the one that usually is positive, or the last."""
    if named:
        return classes[class_index(classes, named, "--positive")]
    if len(classes) != 2:
        return None
    return classes[0] if leaning(classes[0]) > leaning(classes[1]) else classes[1]
