"""Connected foci of tumour among a bag's tiles, and their sizes."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from pulmo_ray.base.records import Bag

_TURNS = np.linspace(0, np.pi, 24, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_TURNS), np.sin(_TURNS)])
# Tiles touch by a side or a corner.
_TOUCHING = 1.5
TUMOUR_FROM = 0.5


@dataclass(frozen=True)
class Foci:
    """The `rows` of the tumour tiles, the `number` of each one's focus, and each focus's `length` in tiles."""

    rows: np.ndarray
    number: np.ndarray
    length: np.ndarray

    @property
    def longest(self) -> float:
        return float(self.length.max(initial=0))


def find_foci(cells: np.ndarray, is_tumour: np.ndarray) -> Foci:
    """Join the tumour tiles that touch. A focus's length is its greatest extent in any direction."""
    rows = np.flatnonzero(is_tumour)
    if not len(rows):
        return Foci(rows, rows, np.zeros(0))
    pairs = KDTree(cells[rows]).query_pairs(_TOUCHING, output_type="ndarray")
    count, number = csgraph.connected_components(coo_array((np.ones(len(pairs)), pairs.T), (len(rows),) * 2), False)
    order = np.argsort(number, kind="stable")
    reach, starts = cells[rows[order]] @ _DIRECTIONS, np.searchsorted(number[order], np.arange(count))
    return Foci(rows, number, 1 + (np.maximum.reduceat(reach, starts) - np.minimum.reduceat(reach, starts)).max(axis=1))


def focus_mm(bag: Bag, tumour: np.ndarray) -> float | None:
    """Measure a bag's largest focus, from each tile's probability. None if places or sizes are not known."""
    if bag.cells is None or not bag.tile_um:
        return None
    return round(find_foci(bag.cells, tumour > TUMOUR_FROM).longest * bag.tile_um / 1000, 3)
