"""A model's predictions beside the truth."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.spelling import fold_spelling

MAX_ROWS, MAX_CLASSES, MAX_FOLDS = 1_000_000, 200, 10_000
OVERALL = "overall"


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
        """Each row's patient as a number from 0."""
        return pd.factorize(self.patient)[0]

    @property
    def patients(self) -> int:
        return int(self.cluster.max()) + 1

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
    """`label` [N] indexes `classes`, and `probability` is [N, C]."""

    classes: tuple[str, ...]
    label: np.ndarray
    probability: np.ndarray

    @property
    def truth(self) -> np.ndarray:
        """bool [N, C]."""
        return self.label[:, None] == np.arange(len(self.classes))

    def frame(self) -> pd.DataFrame:
        columns = {f"prob_{name}": self.probability[:, index] for index, name in enumerate(self.classes)}
        return super().frame().assign(label=np.array(self.classes, object)[self.label], **columns)


@dataclass(frozen=True)
class Survival(Predictions):
    """A higher `risk` predicts an earlier event."""

    time: np.ndarray
    event: np.ndarray
    risk: np.ndarray

    def frame(self) -> pd.DataFrame:
        return super().frame().assign(time=self.time, event=self.event.astype(int), risk=self.risk)


def class_index(classes: tuple[str, ...], name: str, where: str) -> int:
    """The class that the user means by `name`."""
    keys = [fold_spelling(known) for known in classes]
    if fold_spelling(name) not in keys:
        raise InputError(f"{where}: there is no class '{name}'. {suggest(name, classes)}")
    return keys.index(fold_spelling(name))


def positive_class(classes: tuple[str, ...], named: str | None) -> str | None:
    """The class given with --positive, or else the last of two."""
    if named:
        return classes[class_index(classes, named, "--positive")]
    return classes[-1] if len(classes) == 2 else None
