"""A bag's attention as pictures of its slides."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.records import ShardInfo, Transform
from pulmo_ray.config.slides import TilingOptions
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.features.shard import Shard
from pulmo_ray.mil.foci import TUMOUR_FROM, find_foci
from pulmo_ray.report.heatmaps import TOP_TILE_PX, TOP_TILES, Canvas, Frame, scaled, tile_sheet
from pulmo_ray.slides.grid import TileGrid
from pulmo_ray.slides.opened import opened
from pulmo_ray.slides.overview import read_overview
from pulmo_ray.slides.sources import source_at
from pulmo_ray.slides.tiles import read_tiles


def by_slide(attention: np.ndarray, shards: list[Shard]) -> list[np.ndarray]:
    """Scale a bag's attention from 0 to 1, and divide it among its slides."""
    return np.split(scaled(attention), np.cumsum([len(shard.embeddings) for shard in shards])[:-1])


def _attention_table(info: ShardInfo, corners: np.ndarray, attention: np.ndarray, tumour: np.ndarray | None) -> bytes:
    """Write the tiles' weights as the model gave them, which sum to 1 over a bag."""
    columns = {"x": corners[:, 0], "y": corners[:, 1], "attention": attention}
    table = pd.DataFrame(columns | ({} if tumour is None else {"tumour": tumour}))
    table.attrs = {"format": 1, "tile_px": info.tile_px, "tile_um": info.tile_um}
    return table.to_parquet(index=False)


def pictures(
    shards: list[Shard],
    origins: tuple[Attempt, ...],
    maps: dict[str, tuple[np.ndarray, np.ndarray | None]],
    cache_gb: float,
    warnings: list[str],
) -> Iterator[tuple[str, str, bytes]]:
    """Yield each picture's model, path and content. A slide is opened once for all the models.

    `maps` has each model's attention and, if it looks for foci, each tile's probability of tumour.
    """
    parts = {name: by_slide(attention, shards) for name, (attention, _) in maps.items()}
    starts = np.cumsum([0, *(len(shard.embeddings) for shard in shards)])
    for index, (shard, origin) in enumerate(zip(shards, origins, strict=True)):
        if shard.corners is None or not shard.info.tile_px:
            continue
        tops = {name: np.argsort(-scores[index], kind="stable")[:TOP_TILES] for name, scores in parts.items()}
        canvas, tiles, problem = canvas_of(shard, origin, np.unique(np.concatenate(list(tops.values()))), cache_gb)
        if problem:
            warnings.append(problem)
        for name, top in tops.items():
            scores, slide = parts[name][index], shard.info.slide_id
            yield name, f"heatmaps/{slide}.png", canvas.png(scores)
            attention, tumour = maps[name]
            own = slice(starts[index], starts[index + 1])
            tumour = None if tumour is None else tumour[own]
            yield (
                name,
                f"attention/{slide}.parquet",
                _attention_table(shard.info, shard.corners, attention[own], tumour),
            )
            if tumour is not None:
                foci = find_foci(shard.corners // shard.info.tile_px, tumour > TUMOUR_FROM)
                yield name, f"foci/{slide}.geojson", canvas.outlines(foci.rows, foci.number, foci.length)
            yield name, f"heatmaps/{slide}.geojson", canvas.geojson(scores, tumour)
            if rows := [row for row in top if row in tiles]:
                sheet = tile_sheet([tiles[row] for row in rows], scores[rows], shard.corners[rows])
                yield name, f"top_tiles/{slide}.jpg", sheet


def canvas_of(
    shard: Shard, origin: Attempt, rows: np.ndarray, cache_gb: float
) -> tuple[Canvas, dict[int, np.ndarray], str]:
    """Return the slide's canvas and the pixels of some tiles. If it has gone or changed, a blank canvas and why."""
    info, corners = shard.info, shard.corners
    assert corners is not None and info.tile_px
    frame, backdrop, tiles, problem = Frame.of(info, corners), None, dict[int, np.ndarray](), ""
    if info.recipe.imported_from:
        return Canvas(info, corners, frame, None), tiles, "Imported features have no slide, so heatmaps are on white."
    try:
        if not origin.path or (source := source_at(origin.path)).size != origin.bytes:
            raise SlideError(f"it is no longer at {origin.path or 'a known place'}, or has changed")
        with opened(source, TilingOptions().tissue, cache_gb) as found:
            slide = found.slide
            backdrop = frame.cut_from(read_overview(slide, info.mpp or 1, frame.step).pixels, slide.size)
            level = slide.coarsest_level(info.tile_px / TOP_TILE_PX)
            grid = TileGrid(info.tile_px, level, corners[rows, 0], corners[rows, 1], np.ones(len(rows)))
            for batch in read_tiles(slide, grid, [Transform(size=TOP_TILE_PX, resize=TOP_TILE_PX)], 64):
                tiles |= dict(zip(rows[batch.rows].tolist(), batch.views[0], strict=True))
    except (SlideError, InputError) as error:
        problem = f"The heatmap of {info.slide_id} lacks the slide's picture: {error}"
    return Canvas(info, corners, frame, backdrop), tiles, problem
