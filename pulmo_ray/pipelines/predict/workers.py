"""Answer for one bag, with every model that asks."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.storage import File
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.features.bags import bag_of
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.features.shard import read_shard
from pulmo_ray.pipelines.predict.models import Frozen

_loaded: dict[str, Any] = {}


@dataclass(frozen=True)
class Question:
    """One bag's shards, the models (by name) that take them, and where its slides were when they were extracted."""

    files: tuple[File, ...]
    models: tuple[str, ...]
    origins: tuple[Attempt, ...]


@dataclass
class Reply:
    """By model name: `outputs`, and `pictures` by their path. `seconds` are for the whole bag."""

    question: Question
    outputs: dict[str, Any] = field(default_factory=dict)
    pictures: dict[str, dict[str, bytes]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    failure: str = ""


def passed_on(question: Question) -> Iterator[Question]:
    yield question


@dataclass(frozen=True)
class Scorer:
    """`models` is Ray's reference to them. A worker loads them once, and keeps them for its next task."""

    models: Any
    key: str
    device: str
    heatmaps: bool
    cache_gb: float

    @classmethod
    def of(cls, models: list[Frozen], device: str, config: PredictConfig) -> "Scorer":
        import ray

        key = key_for([(model.name, model.url, model.key) for model in models], device)
        return cls(ray.put(models), key, device, not config.no_heatmaps, config.cache_gb)

    def _networks(self) -> dict[str, tuple[Frozen, list[Any]]]:
        import ray

        from pulmo_ray.base.devices import prepare_process
        from pulmo_ray.mil.model import load_model

        if self.key not in _loaded:
            prepare_process(1)
            _loaded.clear()
            _loaded[self.key] = {
                m.name: (m, [load_model(m.card, data, m.url).to(self.device) for data in m.folds.values()])
                for m in ray.get(self.models)
            }
        return _loaded[self.key]

    def warmed(self) -> Callable[[Question], Reply]:
        from pulmo_ray.pipelines.predict import drawing  # noqa: F401

        self._networks()
        return self.answer

    def replies(self, question: Question) -> Iterator[Reply]:
        yield self.answer(question)

    def answer(self, question: Question) -> Reply:
        from pulmo_ray.mil.model import ensemble

        networks, reply, attention, started = self._networks(), Reply(question), {}, time.perf_counter()
        try:
            shards = [read_shard(file.url) for file in question.files]
        except SlideError as error:
            return Reply(question, failure=str(error))
        bag = bag_of(shards)
        for name in question.models:
            model, folds = networks[name]
            if (width := bag.embeddings.shape[1]) != model.card.width:
                raise InputError(
                    f"{model.url} takes {model.card.width} values a tile, and these features have {width}."
                )
            outputs, weights = ensemble(folds, bag)
            if not np.isfinite(outputs).all():
                return Reply(question, failure=f"{model.url} gives no finite output")
            reply.outputs[name], reply.pictures[name] = outputs.tolist(), {}
            if weights is not None and self.heatmaps:
                attention[name] = weights
        reply.seconds["predict"], started = time.perf_counter() - started, time.perf_counter()
        if attention:
            from pulmo_ray.pipelines.predict.drawing import pictures

            for name, path, data in pictures(shards, question.origins, attention, self.cache_gb):
                reply.pictures[name][path] = data
        reply.seconds["heatmap"] = time.perf_counter() - started
        return reply
