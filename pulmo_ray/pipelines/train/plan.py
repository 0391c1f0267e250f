"""Everything that training settles, and can refuse, before Ray starts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError, many, some
from pulmo_ray.base.predictions import Predictions, positive_class
from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.base.spelling import key_of
from pulmo_ray.base.storage import File
from pulmo_ray.cohort.cohort import Cohort, blank_predictions, build_cohort, describe_outcome
from pulmo_ray.cohort.exposure import TRANSDUCTIVE, is_transductive, public_pretraining_notes
from pulmo_ray.cohort.overlap import Contents, Roster, contents_of, find_overlap
from pulmo_ray.config.train import FitOptions, TaskOptions, TrainConfig
from pulmo_ray.encoders.resolve import store_name
from pulmo_ray.features.bags import Bags, slide_contents, usable_shards
from pulmo_ray.features.provenance import read_provenance
from pulmo_ray.features.shard import read_width
from pulmo_ray.features.store import Store
from pulmo_ray.mil.card import find_card
from pulmo_ray.mil.registry import AGGREGATORS, find_aggregator, parse_settings
from pulmo_ray.pipelines.stores import archives_of, select_shards

COHORT_FILES = ("predictions.csv", "metrics.csv", "splits.csv", "unmatched.csv", "notes.txt")


@dataclass(frozen=True)
class Features:
    """One encoder's. `infos` and `files` have a list of slides for each of the cohort's samples."""

    infos: list[list[ShardInfo]]
    files: list[list[File]]
    contents: Contents
    width: int
    folder: str | None
    transductive: bool
    cache_gb: float

    @property
    def recipe(self) -> Recipe:
        return self.infos[0][0].recipe

    @cached_property
    def bags(self) -> Bags:
        return Bags(self.files, self.cache_gb)

    @cached_property
    def keys(self) -> np.ndarray:
        return np.array([key_for([info.model_dump_json() for info in infos]) for infos in self.infos], object)

    @cached_property
    def bag_bytes(self) -> np.ndarray:
        return np.array([sum(file.size for file in files) for files in self.files])


@dataclass(frozen=True)
class Task:
    """Samples and folds, the same for every encoder. `truth` has a row for each of the cohort's samples."""

    cohort: Cohort
    truth: Predictions
    features: dict[str, Features]
    positive: str | None
    description: list[str]
    notes: list[str]

    @cached_property
    def _rows(self) -> dict[Any, np.ndarray]:
        return {key: rows.to_numpy() for key, rows in self.cohort.splits.groupby(["fold", "role"])["sample"]}

    def rows(self, fold: int, role: str) -> np.ndarray:
        return self._rows[fold, role]

    @cached_property
    def folds(self) -> int:
        return self.cohort.splits["fold"].nunique()


@dataclass(frozen=True)
class Plan:
    """One configuration, to be fitted on every fold."""

    task: Task
    features: Features
    aggregator: str
    settings: dict[str, Any]
    options: FitOptions
    released: Path | None


def plan_run(config: TrainConfig) -> Plan:
    aggregator = find_aggregator(config.aggregator)
    settings = parse_settings(aggregator, config.setting)
    shards = select_shards(config.store, [config.encoder] if config.encoder else [])
    if len(shards) > 1:
        raise InputError(f"{config.store} has the features of {some(shards, 10)}. Choose one with --encoder.")
    if config.weights and not AGGREGATORS[aggregator].weights:
        raise InputError(f"--weights: {aggregator} has no released weights, and is trained from the start.")
    task = plan_task(config, shards)
    [features] = task.features.values()
    if problem := misfit(aggregator, features):
        raise InputError(problem)
    options = fit_options(config, batch=config.batch or config.workers)
    return Plan(task, features, aggregator, settings, options, released_weights(aggregator, config.weights))


def fit_options(config: TaskOptions, **changes: Any) -> FitOptions:
    return FitOptions.parse(config.model_dump(include=set(FitOptions.model_fields)) | changes)


def plan_task(config: TaskOptions, shards: dict[str, dict[str, File]], split_as: Cohort | None = None) -> Task:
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
        raise InputError(f"In {store.url}, no slide has features of all of {some(infos)}. Choose with --encoder.")
    if partial := sorted(set().union(*infos.values()) - common.keys()):
        notes.append(f"Left out {many(len(partial), 'slide')} that not every encoder has: {some(partial, 3)}.")
    cohort = build_cohort(config, common, split_as)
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
        )
    notes += cohort.notes + [f"{TRANSDUCTIVE} ({name})" for name, found in features.items() if found.transductive]
    positive = positive_class(cohort.classes, config.positive)
    truth = blank_predictions(cohort.samples, cohort.classes, positive)
    return Task(cohort, truth, features, positive, describe_outcome(cohort.samples, config, positive), notes)


def require_same_task(task: Task, config: TaskOptions) -> None:
    """Refuse to replace a model of another outcome, or of other patients altogether."""
    if (card := find_card(storage.join(config.out, "model"))) is None:
        return
    earlier = card.labelling.get("target") or card.labelling.get("time") or "another task"
    if key_of(earlier) != key_of(config.target or config.time or "") or bool(card.classes) != bool(config.target):
        raise InputError(f"{config.out} holds a model of {earlier}, which would be lost. Use another --out.")
    contents = contents_of(task.cohort.samples, next(iter(task.features.values())).contents)
    if not find_overlap(Roster(card.patients, card.fingerprints, card.salt), task.truth.patient, contents).describe():
        raise InputError(f"{config.out} holds a model of other patients, which would be lost. Use another --out.")


def misfit(aggregator: str, features: Features) -> str | None:
    """Why the aggregator cannot take these features."""
    spec, ours = AGGREGATORS[aggregator], features.recipe.encoder
    if spec.encoder and not spec.takes(ours, features.width):
        encoder, width = spec.encoder
        return (
            f"{aggregator} was pretrained on {encoder} features of {width} values, and these are {ours}'s, "
            f"of {features.width}. Extract with --encoder {store_name(encoder)}."
        )
    if aggregator == "gigapath" and (bare := [i.slide_id for infos in features.infos for i in infos if not i.tile_px]):
        return f"gigapath needs the tiles' positions, which were not imported for {some(bare, 3)}."
    return None


def released_weights(aggregator: str, given: str | None) -> Path | None:
    if (name := AGGREGATORS[aggregator].weights) is None:
        return None
    path = Path(given or "").expanduser().absolute()
    path = path / name if path.is_dir() else path
    if not given or not path.is_file():
        raise InputError(
            f"{aggregator} needs its released weights. Get {name} from its authors, and pass it with --weights."
        )
    return path
