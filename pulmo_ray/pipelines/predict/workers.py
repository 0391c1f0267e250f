"""Score one bag with every model that asks, and draw its slides."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.records import Transform
from pulmo_ray.base.storage import File
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.config.slides import TilingOptions
from pulmo_ray.features.bags import bag_of
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.features.shard import Shard, read_shard
from pulmo_ray.pipelines.predict.models import Frozen
from pulmo_ray.slides.sources import source_at

if TYPE_CHECKING:
    from pulmo_ray.report.heatmaps import Canvas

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
        from pulmo_ray.report import heatmaps  # noqa: F401
        from pulmo_ray.slides import opened, tiles  # noqa: F401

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
            self._draw(reply, shards, attention)
        reply.seconds["heatmap"] = time.perf_counter() - started
        return reply

    def _draw(self, reply: Reply, shards: list[Shard], attention: dict[str, np.ndarray]) -> None:
        from pulmo_ray.report.heatmaps import TOP_TILES, scaled, tile_sheet

        edges = np.cumsum([len(shard.embeddings) for shard in shards])[:-1]
        parts = {name: np.split(scaled(weights), edges) for name, weights in attention.items()}
        for index, (shard, origin) in enumerate(zip(shards, reply.question.origins, strict=True)):
            if shard.corners is None or not shard.info.tile_px:
                continue
            tops = {name: np.argsort(-scores[index], kind="stable")[:TOP_TILES] for name, scores in parts.items()}
            canvas, tiles = canvas_of(shard, origin, np.unique(np.concatenate(list(tops.values()))), self.cache_gb)
            for name, top in tops.items():
                scores, slide, pictures = parts[name][index], shard.info.slide_id, reply.pictures[name]
                pictures[f"heatmaps/{slide}.png"] = canvas.png(scores)
                pictures[f"heatmaps/{slide}.geojson"] = canvas.geojson(scores)
                if rows := [row for row in top if row in tiles]:
                    sheet = tile_sheet([tiles[row] for row in rows], scores[rows], shard.corners[rows])
                    pictures[f"top_tiles/{slide}.jpg"] = sheet


def canvas_of(shard: Shard, origin: Attempt, rows: np.ndarray, cache_gb: float) -> tuple["Canvas", dict[int, Any]]:
    """The slide's canvas, and the pixels of some of its tiles. If the slide has gone or changed, a blank one."""
    from pulmo_ray.report.heatmaps import TOP_TILE_PX, Canvas, Frame
    from pulmo_ray.slides.grid import TileGrid
    from pulmo_ray.slides.opened import opened
    from pulmo_ray.slides.overview import read_overview
    from pulmo_ray.slides.tiles import read_tiles

    info, corners = shard.info, shard.corners
    assert corners is not None and info.tile_px
    frame, backdrop, tiles = Frame.of(info, corners), None, dict[int, np.ndarray]()
    with suppress(SlideError, InputError):
        if origin.path and not info.recipe.imported_from and (source := source_at(origin.path)).size == origin.bytes:
            with opened(source, TilingOptions().tissue, cache_gb) as found:
                slide = found.slide
                backdrop = frame.cut_from(read_overview(slide, info.mpp or 1, frame.step).pixels, slide.size)
                level = slide.coarsest_level(info.tile_px / TOP_TILE_PX)
                grid = TileGrid(info.tile_px, level, corners[rows, 0], corners[rows, 1], np.ones(len(rows)))
                for batch in read_tiles(slide, grid, [Transform(size=TOP_TILE_PX, resize=TOP_TILE_PX)], 64):
                    tiles |= dict(zip(rows[batch.rows].tolist(), batch.views[0], strict=True))
    return Canvas(info, corners, frame, backdrop), tiles
