"""Join a slide's embeddings, which arrive in pieces and in any order."""

import tempfile
from dataclasses import dataclass

import numpy as np

from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import ShardInfo
from pulmo_ray.features.shard import Shard

# A slide fails when more than this share of its tiles is damaged, unless they are few: one stored tile can spoil nine.
MAX_DAMAGED_SHARE, FEW_DAMAGED = 0.1, 9
_IN_MEMORY_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Piece:
    """Some `rows` of a slide's grid of `info.tiles` tiles, and the rows that could not be decoded."""

    info: ShardInfo
    rows: np.ndarray
    corners: np.ndarray
    tissue: np.ndarray
    damaged: np.ndarray


class Assembly:
    """A slide's features, as their pieces come in.

    Each row has a fixed place, so a piece that comes twice does no harm.
    """

    def __init__(self, info: ShardInfo) -> None:
        self.info = info
        self._seen, self._good = np.zeros(info.tiles, bool), np.zeros(info.tiles, bool)
        self._corners, self._tissue = np.zeros((info.tiles, 2), np.int64), np.zeros(info.tiles, np.float32)
        self._embeddings: np.ndarray | None = None
        self._precisions: set[str] = set()

    @property
    def complete(self) -> bool:
        return bool(self._seen.all())

    def add(self, piece: Piece, embeddings: np.ndarray | None, precision: str) -> None:
        if piece.info != self.info:
            raise SlideError("the file changed while it was being read. Run again")
        self._seen[piece.rows] = self._seen[piece.damaged] = self._good[piece.rows] = True
        if embeddings is not None:
            if self._embeddings is None:
                self._embeddings = _buffer(self.info.tiles, embeddings.shape[1])
            self._embeddings[piece.rows] = embeddings
            self._corners[piece.rows], self._tissue[piece.rows] = piece.corners, piece.tissue
            self._precisions.add(precision)

    def shard(self) -> Shard:
        total, kept = self.info.tiles, int(self._good.sum())
        if self._embeddings is None or total - kept > max(MAX_DAMAGED_SHARE * total, FEW_DAMAGED):
            raise SlideError(f"damaged: {total - kept} of its {total} tiles cannot be decoded. Copy or scan it again")
        facts = {"tiles": kept, "dropped_tiles": total - kept, "precision": "+".join(sorted(self._precisions))}
        rows = slice(None) if kept == total else self._good
        return Shard(
            self.info.model_copy(update=facts), self._embeddings[rows], self._corners[rows], self._tissue[rows]
        )


def _buffer(rows: int, width: int) -> np.ndarray:
    """Large slides wait in a nameless file, so that many can be under way at once."""
    if 2 * rows * width <= _IN_MEMORY_BYTES:
        return np.zeros((rows, width), np.float16)
    with tempfile.TemporaryFile(dir=cache_home()) as file:
        return np.memmap(file, np.float16, "w+", shape=(rows, width))
