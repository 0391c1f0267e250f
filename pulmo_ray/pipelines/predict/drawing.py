"""A bag's attention as pictures of its slides."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.records import Transform
from pulmo_ray.config.slides import TilingOptions
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.features.shard import Shard
from pulmo_ray.report.heatmaps import TOP_TILE_PX, TOP_TILES, Canvas, Frame, scaled, tile_sheet
from pulmo_ray.slides.grid import TileGrid
from pulmo_ray.slides.opened import opened
from pulmo_ray.slides.overview import read_overview
from pulmo_ray.slides.sources import source_at
from pulmo_ray.slides.tiles import read_tiles


def by_slide(attention: np.ndarray, shards: list[Shard]) -> list[np.ndarray]:
    """Scaled over the whole bag."""
    return np.split(scaled(attention), np.cumsum([len(shard.embeddings) for shard in shards])[:-1])


def pictures(
    shards: list[Shard], origins: tuple[Attempt, ...], attention: dict[str, np.ndarray], cache_gb: float
) -> Iterator[tuple[str, str, bytes]]:
    """The model's name, the path and the content of each. A slide is opened once for all the models."""
    parts = {name: by_slide(weights, shards) for name, weights in attention.items()}
    for index, (shard, origin) in enumerate(zip(shards, origins, strict=True)):
        if shard.corners is None or not shard.info.tile_px:
            continue
        tops = {name: np.argsort(-scores[index], kind="stable")[:TOP_TILES] for name, scores in parts.items()}
        canvas, tiles = canvas_of(shard, origin, np.unique(np.concatenate(list(tops.values()))), cache_gb)
        for name, top in tops.items():
            scores, slide = parts[name][index], shard.info.slide_id
            yield name, f"heatmaps/{slide}.png", canvas.png(scores)
            yield name, f"heatmaps/{slide}.geojson", canvas.geojson(scores)
            if rows := [row for row in top if row in tiles]:
                sheet = tile_sheet([tiles[row] for row in rows], scores[rows], shard.corners[rows])
                yield name, f"top_tiles/{slide}.jpg", sheet


def canvas_of(shard: Shard, origin: Attempt, rows: np.ndarray, cache_gb: float) -> tuple[Canvas, dict[int, np.ndarray]]:
    """The slide's canvas, and the pixels of some of its tiles. If the slide has gone or changed, a blank one."""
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
