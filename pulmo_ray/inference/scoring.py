"""Score one bag, with every model that needs it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.records import Bag
from pulmo_ray.base.storage import File
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.features.bags import bag_of
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.features.shard import read_shard
from pulmo_ray.inference.models import TrainedModel
from pulmo_ray.mil.familiarity import Reference

_loaded: dict[str, Any] = {}


@dataclass(frozen=True)
class BagRequest:
    """One bag's shards, the models (by name) that take them, and where its slides were when they were extracted."""

    files: tuple[File, ...]
    models: tuple[str, ...]
    origins: tuple[Attempt, ...]


@dataclass
class BagResult:
    """A bag's `outputs` by model name, and their `pictures` by path. `seconds` are for the whole bag."""

    request: BagRequest
    outputs: dict[str, Any] = field(default_factory=dict)
    distances: dict[str, float | None] = field(default_factory=dict)
    focus_mm: dict[str, float | None] = field(default_factory=dict)
    pictures: dict[str, dict[str, bytes]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    failure: str = ""
    warnings: list[str] = field(default_factory=list)


def distance_of(model: TrainedModel, bag: Bag) -> float | None:
    """Measure how unlike the training data a bag is, if the model has a record of them."""
    return Reference.from_bytes(model.reference).distance(bag) if model.reference else None


def passed_on(request: BagRequest) -> Iterator[BagRequest]:
    yield request


@dataclass(frozen=True)
class Scorer:
    """Scores bags on a worker, which fetches the `models` once and keeps them for its next task."""

    models: Callable[[], list[TrainedModel]]
    key: str
    device: str
    heatmaps: bool
    cache_gb: float

    @classmethod
    def of(
        cls, models: list[TrainedModel], device: str, config: PredictConfig, share: Callable[[Any], Any]
    ) -> "Scorer":
        key = key_for(models=[(model.name, model.url, model.key) for model in models], device=device)
        return cls(share(models), key, device, not config.no_heatmaps, config.cache_gb)

    def _networks(self) -> dict[str, tuple[TrainedModel, list[Any]]]:
        from pulmo_ray.base.devices import prepare_process
        from pulmo_ray.mil.model import load_model

        if self.key not in _loaded:
            prepare_process(1)
            _loaded.clear()
            _loaded[self.key] = {
                m.name: (m, [load_model(m.card, data, m.url).to(self.device) for data in m.folds.values()])
                for m in self.models()
            }
        return _loaded[self.key]

    def warmed(self) -> Callable[[BagRequest], BagResult]:
        from pulmo_ray.inference import drawing  # noqa: F401

        self._networks()
        return self.answer

    def results(self, request: BagRequest) -> Iterator[BagResult]:
        yield self.answer(request)

    def answer(self, request: BagRequest) -> BagResult:
        from pulmo_ray.mil.model import ensemble

        networks, result, attention, started = self._networks(), BagResult(request), {}, time.perf_counter()
        try:
            shards = [read_shard(file.url) for file in request.files]
        except SlideError as error:
            return BagResult(request, failure=str(error))
        bag = bag_of(shards)
        for name in request.models:
            model, folds = networks[name]
            if (width := bag.embeddings.shape[1]) != model.card.width:
                raise InputError(
                    f"{model.url} takes {model.card.width} values a tile, and these features have {width}."
                )
            reading = ensemble(folds, bag)
            if not np.isfinite(reading.outputs).all():
                return BagResult(request, failure=f"{model.url} gives no finite output")
            result.outputs[name], result.pictures[name] = reading.outputs.tolist(), {}
            result.focus_mm[name] = reading.focus_mm
            result.distances[name] = distance_of(model, bag)
            if reading.attention is not None and self.heatmaps:
                attention[name] = reading.attention, reading.tumour
        result.seconds["predict"], started = time.perf_counter() - started, time.perf_counter()
        if attention:
            from pulmo_ray.inference.drawing import pictures

            for name, path, data in pictures(shards, request.origins, attention, self.cache_gb, result.warnings):
                result.pictures[name][path] = data
        result.seconds["heatmap"] = time.perf_counter() - started
        return result
