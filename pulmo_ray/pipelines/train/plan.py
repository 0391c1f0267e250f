"""Everything that a training run settles, and can refuse, before Ray starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.predictions import Classified, Predictions, Survival, positive_class
from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.base.storage import File
from pulmo_ray.cohort.cohort import Cohort, build_cohort
from pulmo_ray.config.train import TrainConfig
from pulmo_ray.encoders.resolve import store_name
from pulmo_ray.features.bags import usable_shards
from pulmo_ray.features.shard import read_width
from pulmo_ray.features.store import Store
from pulmo_ray.mil.registry import AGGREGATORS, find_aggregator, parse_settings


@dataclass(frozen=True)
class Plan:
    """`truth` and `files` have a row for each of the cohort's samples."""

    cohort: Cohort
    truth: Predictions
    files: list[list[File]]
    infos: dict[str, ShardInfo]
    recipe: Recipe
    width: int
    aggregator: str
    settings: dict[str, Any]
    released: Path | None
    positive: str | None
    notes: list[str]

    def rows(self, fold: int, role: str) -> np.ndarray:
        splits = self.cohort.splits
        return splits.loc[(splits["fold"] == fold) & (splits["role"] == role), "sample"].to_numpy()

    @property
    def folds(self) -> int:
        return self.cohort.splits["fold"].nunique()


def plan_run(config: TrainConfig) -> Plan:
    aggregator = find_aggregator(config.aggregator)
    settings = parse_settings(aggregator, config.setting)
    store = Store(config.store)
    found = store.select(store_name(config.encoder) if config.encoder else None)
    if len(found) > 1:
        raise InputError(f"{store.url} has the features of {some(found, 10)}. Choose one with --encoder.")
    [(encoder, shards)] = found.items()
    infos, notes = usable_shards(store, encoder, shards)
    cohort = build_cohort(config, {name: info.fingerprint for name, info in infos.items()})
    infos = {name: infos[name] for names in cohort.samples["slides"] for name in names}
    files = [[shards[name] for name in names] for names in cohort.samples["slides"]]
    recipe, width = next(iter(infos.values())).recipe, read_width(files[0][0].url)
    released = _released(aggregator, config, recipe, width)
    if aggregator == "gigapath" and (bare := [name for name, info in infos.items() if not info.tile_px]):
        raise InputError(f"gigapath needs the tiles' positions, which were not imported for {some(bare, 3)}.")
    positive = positive_class(cohort.classes, config.positive)
    facts = (infos, recipe, width, aggregator, settings, released, positive, notes + cohort.notes)
    return Plan(cohort, _truth(cohort), files, *facts)


def _truth(cohort: Cohort) -> Predictions:
    """The outcomes, as predictions that say nothing yet."""
    samples, count = cohort.samples, len(cohort.samples)
    ids = samples["sample_id"].to_numpy(object), samples["patient_id"].to_numpy(object), np.zeros(count, int)
    if not cohort.classes:
        return Survival(*ids, samples["time"].to_numpy(float), samples["event"].to_numpy() == 1, np.zeros(count))
    labels = samples["label"].map(cohort.classes.index).to_numpy(int)
    return Classified(*ids, cohort.classes, labels, np.zeros((count, len(cohort.classes))))


def _released(aggregator: str, config: TrainConfig, recipe: Recipe, width: int) -> Path | None:
    spec = AGGREGATORS[aggregator]
    if spec.weights is None or spec.encoder is None:
        if config.weights:
            raise InputError(f"--weights: {aggregator} has no released weights, and is trained from the start.")
        return None
    encoder, needed = spec.encoder
    if encoder not in recipe.encoder.lower() or width != needed:
        raise InputError(
            f"{aggregator} was pretrained on {encoder} features of {needed} values, and these are {recipe.encoder}'s, "
            f"of {width}. Extract with --encoder {store_name(encoder)}."
        )
    path = Path(config.weights or "").expanduser().absolute()
    path = path / spec.weights if path.is_dir() else path
    if not config.weights or not path.is_file():
        raise InputError(
            f"{aggregator} needs its released weights. Get {spec.weights} from its authors, and pass it with --weights."
        )
    return path
