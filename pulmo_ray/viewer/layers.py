"""What can be laid over a slide. These functions run in a worker process.

A layer has a `box` in level-0 pixels and an `image` that fills it, or else the `rings` of outlines.
"""

import base64
import io
import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import TissueSettings
from pulmo_ray.features.bags import bag_of
from pulmo_ray.features.shard import read_shard
from pulmo_ray.features.store import Store
from pulmo_ray.mil.card import ModelCard, read_folder
from pulmo_ray.mil.foci import TUMOUR_FROM, find_foci
from pulmo_ray.report.heatmaps import JET, TOP_TILES, polygons_of, scaled
from pulmo_ray.slides.opened import opened
from pulmo_ray.slides.sources import Source
from pulmo_ray.slides.tissue import find_tissue
from pulmo_ray.viewer.case_lists import MapSource

if TYPE_CHECKING:
    from pulmo_ray.mil.model import Model

Layer = dict[str, Any]
_TISSUE, _INK = (0, 158, 115), (240, 200, 0)
_LARGEST_MAP_PX, _MOST_PX_PER_TILE, _LISTED_FOCI = 4096, 8, 8


def warm_up() -> None:
    from pulmo_ray.base.devices import prepare_process
    from pulmo_ray.mil import model  # noqa: F401

    prepare_process(2)


def _picture(pixels: np.ndarray, box: list[int]) -> Layer:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return {"image": "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode(), "box": box}


def mask_layers(source: Source, settings: TissueSettings, cache_gb: float) -> dict[str, Layer]:
    """Return the tissue that `extract` would take, and the ink."""
    with opened(source, settings, cache_gb) as slide:
        tissue, ink = slide.masks
        ink = find_tissue(slide.overview, settings)[1] if ink is None else ink
        box = [0, 0, *slide.slide.size]
    return {
        name: _picture(mask[..., None] * np.array([*colour, 255], np.uint8), box) | {"colour": colour}
        for name, mask, colour in [("tissue", tissue, _TISSUE), ("ink", ink, _INK)]
    }


def attention_layer(corners: np.ndarray, side: int, scores: np.ndarray) -> Layer:
    """Colour each tile by its score from 0 to 1. On a plain grid, a tile is one pixel."""
    origin = corners.min(axis=0)
    offsets, extent = corners - origin, np.ptp(corners, axis=0) + side
    common = int(np.gcd.reduce(offsets.ravel(), initial=side))
    step = max(common, math.ceil(side / _MOST_PX_PER_TILE), math.ceil(extent.max() / _LARGEST_MAP_PX))
    cells, span = offsets // step, max(round(side / step), 1)
    levels = np.full(cells.max(axis=0)[::-1] + span, -1, np.int16)
    for down, across in np.ndindex(span, span):
        np.maximum.at(levels, (cells[:, 1] + down, cells[:, 0] + across), (255 * scores).round().astype(np.int16))
    colours = np.vstack([np.c_[JET, np.full(256, 255)], np.zeros(4)]).astype(np.uint8)
    box = [*origin.tolist(), levels.shape[1] * step, levels.shape[0] * step]
    top = np.argsort(-scores, kind="stable")[:TOP_TILES]
    places = [{"box": [*corners[row].tolist(), side, side], "score": float(scores[row])} for row in top]
    return _picture(colours[levels], box) | {"scale": JET[::15].tolist(), "places": places}


def _foci_layer(corners: np.ndarray, side: int, tile_um: float | None, tumour: np.ndarray) -> Layer:
    foci, rings, places = find_foci(corners // side, tumour > TUMOUR_FROM), [], []
    if len(foci.rows):
        rings = [ring for polygon in polygons_of(corners[foci.rows], side) for ring in polygon]
    for focus in np.argsort(-foci.length, kind="stable")[:_LISTED_FOCI]:
        own = corners[foci.rows[foci.number == focus]]
        mm = tile_um and float(foci.length[focus] * tile_um / 1000)
        places.append({"box": [*own.min(axis=0).tolist(), *(np.ptp(own, axis=0) + side).tolist()], "mm": mm})
    return {"rings": rings, "places": places, "colour": (0, 0, 0)}


def _maps(
    corners: np.ndarray, side: int, tile_um: float | None, scores: np.ndarray, tumour: np.ndarray | None
) -> dict[str, Any]:
    layers = {"attention": attention_layer(corners, side, scores)}
    if tumour is not None:
        layers["foci"] = _foci_layer(corners, side, tile_um, tumour)
    return {"layers": layers, "mpp": tile_um and tile_um / side}


def _rows_of(sizes: list[int], index: int) -> slice:
    """Find one slide's tiles among those of its bag."""
    return slice(sum(sizes[:index]), sum(sizes[: index + 1]))


def saved_map_layers(urls: list[str], index: int) -> dict[str, Any]:
    """Read the attention that `predict` wrote for a bag's slides, and return the maps of one of them."""
    try:
        tables = [pd.read_parquet(io.BytesIO(storage.read(url))) for url in urls]
        own, attention = tables[index], np.concatenate([table["attention"] for table in tables])
        scores, tumour = scaled(attention)[_rows_of(list(map(len, tables)), index)], own.get("tumour")
        place = own[["x", "y"]].to_numpy(), own.attrs["tile_px"], own.attrs["tile_um"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{urls[index]} is damaged. Delete it, and predict again.") from error
    return _maps(*place, scores, None if tumour is None else tumour.to_numpy()) | {"caption": "As it was predicted."}


@lru_cache(4)
def _models(url: str) -> tuple[ModelCard, list["Model"]]:
    from pulmo_ray.mil.model import load_model

    card, files = read_folder(url)
    return card, [load_model(card, data, url) for data in files]


def map_layers(source: MapSource, bag: list[str], slide: str, fold: int | None) -> dict[str, Any]:
    """Run one fold's model, or all, on a bag. Return the maps of one of its slides, and a `caption`."""
    from pulmo_ray.mil.model import ensemble

    card, models = _models(source.model)
    if fold is not None and not 0 <= fold < len(models):
        raise InputError(f"{source.model} has no fold {fold}.")
    store, encoder = Store(source.store), source.encoder or card.recipe.encoder
    shards, index = [read_shard(store.shard_url(encoder, name)) for name in bag], bag.index(slide)
    shard = shards[index]
    if shard.embeddings.shape[1] != card.width:
        raise InputError(f"The features in {source.store} are not those that this model takes.")
    reading = ensemble(models if fold is None else [models[fold]], bag_of(shards))
    if reading.attention is None:
        return {"caption": f"The model, {card.aggregator}, has no attention to show."}
    if shard.corners is None or not (side := shard.info.tile_px):
        return {"caption": "These features were imported without their tiles' positions, so there is no map."}
    own = _rows_of([len(each.embeddings) for each in shards], index)
    tumour = None if reading.tumour is None else reading.tumour[own]
    maps = _maps(shard.corners, side, shard.info.tile_um, scaled(reading.attention)[own], tumour)
    whose = "the mean of all folds" if fold is None else f"fold {fold}"
    unseen = ", which did not see this patient" if source.is_cross_validated else ""
    return maps | {"caption": f"From {card.aggregator}: {whose}{unseen}."}
