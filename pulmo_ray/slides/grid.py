"""Which tiles to cut from a slide, and from which level."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.slide import MAX_SIDE_PX, Slide

MAX_TILES = 5_000_000
_BARELY_CHANGED = 0.05


@dataclass(frozen=True)
class TileGrid:
    """Whole tiles of side `tile_px`, anchored at the level-0 origin, in raster order."""

    tile_px: int
    level: int
    x: np.ndarray
    y: np.ndarray
    tissue: np.ndarray

    def __len__(self) -> int:
        return len(self.x)


@dataclass(frozen=True)
class Footprint:
    """Where a slide's tiles lie, in about a kilobyte."""

    packed: bytes

    @staticmethod
    def _places(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.sort(y.astype(np.int64) * MAX_SIDE_PX + x)

    @classmethod
    def of(cls, corners: np.ndarray) -> "Footprint":
        return cls(zlib.compress(np.diff(cls._places(*corners.T), prepend=0).tobytes()))

    def is_close_to(self, grid: TileGrid) -> bool:
        """Whether the two differ in at most a twentieth of their tiles."""
        ours, theirs = np.frombuffer(zlib.decompress(self.packed), np.int64).cumsum(), self._places(grid.x, grid.y)
        return len(np.setxor1d(ours, theirs)) <= _BARELY_CHANGED * len(np.union1d(ours, theirs))


def tile_geometry(slide: Slide, mpp: float, tile_um: float | None, resize: int) -> tuple[int, int]:
    """A tile's side at level 0, and the level to read. Without `tile_um` they follow the paper's rule."""
    if tile_um is None:
        power = round(10 / mpp)
        if power < 10:
            raise SlideError(f"too coarse for the paper's tiling: {mpp:.3g} µm/px is {power}x")
        return (256 if power <= 30 else 512 if power <= 60 else 1024), 0
    exact = tile_um / mpp
    if 2 * exact < resize:
        raise SlideError(
            f"too coarse to tile: at {mpp:.3g} µm/px, a tile of {tile_um:g} µm has {exact:.0f} px, "
            f"and the encoder takes {resize}. Use a scan of higher magnification, or raise --tile-um"
        )
    snapped = 2 ** round(math.log2(exact))
    tile_px = snapped if abs(snapped / exact - 1) <= 0.03 else round(exact)
    return tile_px, slide.coarsest_level(tile_px / resize)


def lay_grid(slide: Slide, mask: np.ndarray, tile_px: int, level: int, min_tissue: float) -> TileGrid:
    width, height = slide.size
    if (width // tile_px) * (height // tile_px) > MAX_TILES:
        raise SlideError(f"over {MAX_TILES:,} tiles of {tile_px} px, the limit for a slide. Raise --tile-um")
    share = _means(_means(mask, height, tile_px).T, width, tile_px).T.round(6)
    rows, columns = np.nonzero(share >= min_tissue)
    return TileGrid(tile_px, level, columns * tile_px, rows * tile_px, share[rows, columns].astype(np.float32))


def _means(values: np.ndarray, length: int, tile_px: int) -> np.ndarray:
    """The exact mean over each whole tile along the first axis of `values`, which spans `length` pixels."""
    step = tile_px * len(values) / length
    means = np.empty((length // tile_px, values.shape[1]))
    for tile in range(len(means)):
        start, stop = tile * step, min((tile + 1) * step, len(values))
        cells = np.arange(int(start), math.ceil(stop))
        overlap = np.minimum(cells + 1, stop) - np.maximum(cells, start)
        means[tile] = overlap @ values[cells] / step
    return means
