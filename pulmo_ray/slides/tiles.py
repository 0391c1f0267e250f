"""Decode a grid's tiles in blocks, so that a stored tile under several of them is decoded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from pulmo_ray.base.records import Transform
from pulmo_ray.slides.grid import TileGrid
from pulmo_ray.slides.slide import DamagedPixels, Slide

_BLOCK_WIDTH, _BLOCK_HEIGHT = 8192, 2048
_MIN_FILL = 0.8


@dataclass(frozen=True)
class TileBatch:
    """Some decoded tiles.

    `views[v][i]` is the uint8 [size, size, 3] image of the grid's row `rows[i]` under transform `v`.
    """

    rows: np.ndarray
    views: list[np.ndarray]
    damaged: np.ndarray


def read_tiles(
    slide: Slide,
    grid: TileGrid,
    transforms: Sequence[Transform],
    batch: int,
    part: tuple[int, int] = (0, 1),
    exact: bool = False,
) -> Iterator[TileBatch]:
    """Every tile of one part (index, count) of the grid, decoded once, as good or as damaged."""
    tiles = _decode_part(slide, grid, *part)
    shapes = [(t.size, t.resize, t.interpolation) for t in transforms]
    while True:
        # Encoders that differ only in normalisation share a resize too.
        views = {shape: np.empty((batch, shape[0], shape[0], 3), np.uint8) for shape in shapes}
        rows: list[int] = []
        damaged: list[int] = []
        for row, pixels in tiles:
            if pixels is None:
                damaged.append(row)
                continue
            for shape, view in views.items():
                view[len(rows)] = _resize(pixels, *shape, exact)
            rows.append(row)
            if len(rows) == batch:
                break
        if not rows and not damaged:
            return
        filled = {shape: view[: len(rows)] for shape, view in views.items()}
        yield TileBatch(np.array(rows, int), [filled[shape] for shape in shapes], np.array(damaged, int))


def decoded_in_order(slide: Slide, grid: TileGrid, batch: int) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield the rows of up to `batch` sound tiles in the grid's order, with their pixels at the level's own size."""
    for start in range(0, len(grid), batch):
        rows = slice(start, start + batch)
        part = TileGrid(grid.tile_px, grid.level, grid.x[rows], grid.y[rows], grid.tissue[rows])
        found = {row: pixels for row, pixels in _decode_part(slide, part, 0, 1) if pixels is not None}
        yield start + np.array(sorted(found), int), [found[row] for row in sorted(found)]


def resized(tiles: Sequence[np.ndarray] | np.ndarray, transform: Transform, exact: bool = False) -> np.ndarray:
    return np.stack([_resize(tile, transform.size, transform.resize, transform.interpolation, exact) for tile in tiles])


def _resize(pixels: np.ndarray, size: int, resize: int, interpolation: str, exact: bool) -> np.ndarray:
    """Pillow's resize or else, several times faster and within a grey level of it, torch's; then the centre crop."""
    if exact:
        resized = np.asarray(Image.fromarray(pixels).resize((resize, resize), Image.Resampling[interpolation.upper()]))
    else:
        image = torch.from_numpy(pixels[None].copy()).permute(0, 3, 1, 2)
        resized = interpolate(image, (resize, resize), mode=interpolation, antialias=True)[0].permute(1, 2, 0).numpy()
    margin = round((resize - size) / 2)
    return resized[margin : margin + size, margin : margin + size]


def _decode_part(slide: Slide, grid: TileGrid, index: int, count: int) -> Iterator[tuple[int, np.ndarray | None]]:
    level = slide.levels[grid.level]
    side = min(round(grid.tile_px / level.downsample), level.width, level.height)
    x = np.minimum(np.round(grid.x / level.downsample), level.width - side).astype(int)
    y = np.minimum(np.round(grid.y / level.downsample), level.height - side).astype(int)

    def decode(rows: np.ndarray) -> Iterator[tuple[int, np.ndarray | None]]:
        """Read the rows' bounding box, or its halves if it holds much glass or some damage."""
        left, top = int(x[rows].min()), int(y[rows].min())
        width, height = int(x[rows].max()) - left + side, int(y[rows].max()) - top + side
        if len(rows) * side**2 >= _MIN_FILL * width * height:
            try:
                region = slide.read(grid.level, left, top, width, height)
            except DamagedPixels:
                if len(rows) == 1:
                    yield rows[0], None
                    return
            else:
                for row in rows:
                    yield row, region[y[row] - top :, x[row] - left :][:side, :side]
                return
        along = x[rows] if width >= height else y[rows]
        first = along <= (along.min() + along.max()) / 2
        yield from decode(rows[first])
        yield from decode(rows[~first])

    across, down = (max(extent // side, 1) * grid.tile_px for extent in (_BLOCK_WIDTH, _BLOCK_HEIGHT))
    block = grid.y // down * slide.size[0] + grid.x // across
    mine = np.array_split(np.argsort(block, kind="stable"), count)[index]
    for rows in np.split(mine, np.flatnonzero(np.diff(block[mine])) + 1):
        if len(rows):
            yield from decode(rows)
