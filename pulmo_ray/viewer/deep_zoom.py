"""A slide as JPEG tiles at every zoom. These functions run in a reader process.

Only a slide's pyramid is read, never its label or macro image. This file imports little, so that readers start soon.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, ImageDraw

from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.native_output import capture_native_output
from pulmo_ray.base.storage import File
from pulmo_ray.slides.formats import open_slide
from pulmo_ray.slides.scale import resolve_mpp
from pulmo_ray.slides.slide import DamagedPixels, Slide
from pulmo_ray.slides.staging import staged

TILE_PX, QUALITY = 256, 85
# A tile that would take a longer read than this is made of its four parts, so memory does not depend on the pyramid.
_LONGEST_READ_PX = 2048


@dataclass(frozen=True)
class SlideFiles:
    """What a reader needs to open a slide."""

    files: tuple[File, ...]
    cache_gb: float
    skip_readers: int = 0


def warm_up() -> None:
    with suppress(ImportError), capture_native_output():
        import cucim.clara  # noqa: F401


@lru_cache(16)
def _opened(path: str, version: str, skip_readers: int) -> Slide:
    try:
        return open_slide(path, skip_readers)
    except SlideError:
        raise
    except Exception as error:  # Parsers of damaged files raise anything.
        raise SlideError(f"cannot be read: {type(error).__name__}: {error}") from error


def _slide(where: SlideFiles, paths: list[str]) -> Slide:
    return _opened(paths[0], where.files[0].version, where.skip_readers)


def _bounds(slide: Slide) -> tuple[int, int, int, int]:
    """Give the scanned part of level 0. Stated bounds can reach beyond it."""
    x, y, width, height = slide.bounds or (0, 0, *slide.size)
    left, top = max(x, 0), max(y, 0)
    return left, top, min(x + width, slide.size[0]) - left, min(y + height, slide.size[1]) - top


def describe(where: SlideFiles, mpp: float | None, fallback_mpp: float | None) -> dict[str, Any]:
    """Give the scanned bounds in level-0 pixels, and the scale if it is known."""
    with staged(where.files, where.cache_gb) as paths:
        slide = _slide(where, paths)
    try:
        mpp = resolve_mpp(slide, mpp, fallback_mpp)[0]
    except SlideError:
        mpp = None
    return {"bounds": _bounds(slide), "mpp": mpp, "tile": TILE_PX}


def tile(where: SlideFiles, level: int, column: int, row: int) -> bytes:
    """Make a tile of the Deep Zoom pyramid over the scanned bounds, whose level 0 is a single pixel."""
    with staged(where.files, where.cache_gb) as paths:
        slide = _slide(where, paths)
        width, height = _bounds(slide)[2:]
        halvings = math.ceil(math.log2(max(width, height))) - level
        if halvings < 0 or column * (TILE_PX << halvings) >= width or row * (TILE_PX << halvings) >= height:
            raise InputError("The slide has no such tile.")
        return _jpeg(_tile(slide, 1 << halvings, column, row))


def square(where: SlideFiles, x: int, y: int, side: int) -> bytes:
    """Make a small picture of a square of level 0."""
    with staged(where.files, where.cache_gb) as paths:
        slide = _slide(where, paths)
        step = max(side / TILE_PX, 1)
        if not 0 < side / slide.levels[slide.coarsest_level(step)].downsample <= 2 * _LONGEST_READ_PX:
            raise InputError("The square is too large.")
        return _jpeg(_region(slide, x, y, side, side, step))


def _jpeg(pixels: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), QUALITY, colorsubsampling="420", fastdct=True)


def _tile(slide: Slide, step: int, column: int, row: int) -> np.ndarray:
    """Return a tile's pixels, each of which spans `step` pixels of level 0."""
    left, top, width, height = _bounds(slide)
    x, y = column * TILE_PX * step, row * TILE_PX * step
    width, height = min(TILE_PX * step, width - x), min(TILE_PX * step, height - y)
    if max(width, height) / slide.levels[slide.coarsest_level(step)].downsample <= _LONGEST_READ_PX:
        return _region(slide, left + x, top + y, width, height, step)
    across, down = (range(math.ceil(2 * side / (TILE_PX * step))) for side in (width, height))
    parts = [[_kept_tile(slide, step // 2, 2 * column + i, 2 * row + j) for i in across] for j in down]
    return np.asarray(Image.fromarray(np.vstack([np.hstack(line) for line in parts])).reduce(2))


_kept_tile = lru_cache(512)(_tile)


def _region(slide: Slide, x: int, y: int, width: int, height: int, step: float) -> np.ndarray:
    """Read a box of level 0 from the coarsest level that serves, and shrink it by `step`."""
    index, size = slide.coarsest_level(step), (math.ceil(width / step), math.ceil(height / step))
    level = slide.levels[index]
    left, top = min(round(x / level.downsample), level.width - 1), min(round(y / level.downsample), level.height - 1)
    left, top = max(left, 0), max(top, 0)
    wide = min(max(round(width / level.downsample), 1), level.width - left)
    tall = min(max(round(height / level.downsample), 1), level.height - top)
    try:
        pixels = slide.read(index, left, top, wide, tall)
    except DamagedPixels:
        image = Image.new("RGB", size, "#999")
        ImageDraw.Draw(image).text((8, 8), "Damaged: this part cannot be decoded", "black")
        return np.asarray(image)
    if (wide, tall) == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BOX, reducing_gap=1))
