"""Everything that training settles, and can refuse, before Ray starts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.base.spelling import key_of
from pulmo_ray.base.storage import File
from pulmo_ray.cohort.cohort import Cohort, build_cohort
from pulmo_ray.cohort.exposure import TRANSDUCTIVE, is_transductive, public_pretraining_notes
from pulmo_ray.cohort.overlap import Contents, Roster, contents_of, find_overlap
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.features.bags import Bags, slide_contents, usable_shards
from pulmo_ray.features.provenance import read_provenance
from pulmo_ray.features.shard import read_width
from pulmo_ray.features.store import Store
from pulmo_ray.inference.stores import archives_of
from pulmo_ray.mil.card import find_card
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.tasks.registry import AnyTask

COHORT_FILES = ("predictions.csv", "metrics.csv", "splits.csv", "unmatched.csv", "notes.txt")
# The role of a fold's training and validation rows together, when each was scored by a fit without its patient.
HELD_OUT = "held_out"
# Beside its outputs by role, a fold may have the size of each test row's largest focus.
FOCUS_MM = "focus_mm"


@dataclass(frozen=True)
class Features:
    """One encoder's features. `infos` and `files` have a list of slides for each of the cohort's samples."""

    infos: list[list[ShardInfo]]
    files: list[list[File]]
    contents: Contents
    width: int
    folder: str | None
    transductive: bool
    cache_gb: float
    cache_may_grow: bool

    @property
    def recipe(self) -> Recipe:
        return self.infos[0][0].recipe

    @cached_property
    def bags(self) -> Bags:
        tile_um = [infos[0].tile_um for infos in self.infos]
        return Bags(self.files, self.cache_gb, self.width, tile_um, self.cache_may_grow)

    @cached_property
    def keys(self) -> np.ndarray:
        """For each sample, a hash of its slides' content and recipe."""
        return np.array([key_for(slides=infos) for infos in self.infos], object)

    @cached_property
    def format_1_keys(self) -> np.ndarray:
        def text(info: ShardInfo) -> str:
            added_since = {name for name in ("revision", "tensors") if getattr(info.recipe, name) is None}
            return info.model_dump_json(exclude={"recipe": added_since})

        return np.array([format_1_key(list(map(text, infos))) for infos in self.infos], object)

    @cached_property
    def bag_bytes(self) -> np.ndarray:
        return np.array([sum(file.size for file in files) for files in self.files])


@dataclass(frozen=True)
class CrossValidationData:
    """Samples and folds, the same for every encoder. `truth` has a row for each of the cohort's samples."""

    cohort: Cohort
    truth: Predictions
    features: dict[str, Features]
    description: list[str]
    notes: list[str]
    horizon: float | None

    @property
    def task(self) -> AnyTask:
        return self.cohort.task

    @cached_property
    def _rows(self) -> dict[Any, np.ndarray]:
        return {key: rows.to_numpy() for key, rows in self.cohort.splits.groupby(["fold", "role"])["sample"]}

    def rows(self, fold: int, role: str) -> np.ndarray:
        if role == HELD_OUT:
            return np.r_[self._rows[fold, "train"], self._rows[fold, "val"]]
        return self._rows[fold, role]

    @cached_property
    def folds(self) -> int:
        return self.cohort.splits["fold"].nunique()


def plan_data(
    config: TaskOptions, shards: dict[str, dict[str, File]], roles: pd.DataFrame | None = None
) -> CrossValidationData:
    store, infos, notes = Store(config.store), {}, []
    for encoder, files in shards.items():
        infos[encoder], remarks = usable_shards(store, encoder, files)
        notes += remarks
    first, *others = infos.values()
    contents = {encoder: slide_contents(shards[encoder], own) for encoder, own in infos.items()}
    common = {
        name: set[str]().union(*(own[name] for own in contents.values()))
        for name in first
        if all(name in other for other in others)
    }
    if not common:
        raise InputError(
            f"In {store.url}, no slide has features of all of {format_list(infos)}. Choose with --encoder."
        )
    if partial := sorted(set().union(*infos.values()) - common.keys()):
        notes.append(
            f"Left out {pluralize(len(partial), 'slide')} that not every encoder has: {format_list(partial, 3)}."
        )
    cohort = build_cohort(config, common, roles)
    bags = cohort.samples["slides"]
    tested = cohort.samples.loc[cohort.splits.loc[cohort.splits["role"] == "test", "sample"].unique()]
    features = {}
    for encoder, own in infos.items():
        recipe = next(iter(own.values())).recipe
        origin = read_provenance(store, recipe)
        notes += public_pretraining_notes(tested, encoder, archives_of(recipe, origin))
        features[encoder] = Features(
            [[own[name] for name in names] for names in bags],
            [[shards[encoder][name] for name in names] for names in bags],
            contents[encoder],
            read_width(shards[encoder][bags[0][0]].url),
            origin.folder,
            is_transductive(tested, config, contents[encoder], origin.seen, encoder),
            config.cache_gb,
            "cache_gb" not in config.model_fields_set,
        )
    notes += cohort.notes + [f"{TRANSDUCTIVE} ({name})" for name, found in features.items() if found.transductive]
    truth, description = cohort.task.truth(cohort.samples), cohort.task.describe(cohort.samples, config)
    return CrossValidationData(cohort, truth, features, description, notes, config.horizon)


def require_same_task(data: CrossValidationData, config: TaskOptions) -> None:
    """Refuse to replace a model of another outcome, or of other patients altogether."""
    if (card := find_card(storage.join(config.out, "model"))) is None:
        return
    earlier = card.labelling.get("target") or card.labelling.get("time") or "another task"
    if key_of(earlier) != key_of(config.outcome or "") or card.task != data.task.kind:
        raise InputError(f"{config.out} holds a model of {earlier}, which would be lost. Use another --out.")
    contents = contents_of(data.cohort.samples, next(iter(data.features.values())).contents)
    if not find_overlap(Roster(card.patients, card.fingerprints, card.salt), data.truth.patient, contents).describe():
        raise InputError(f"{config.out} holds a model of other patients, which would be lost. Use another --out.")
