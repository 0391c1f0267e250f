"""Tile shards: JPEGs laid end to end, and the batches that are streamed from them."""

import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import simplejpeg

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.dino.order import Order

_QUALITY, _READERS, _BATCHES_AHEAD = 90, 16, 3


def compress(tile: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(tile), _QUALITY, colorsubsampling="444")


@dataclass(frozen=True)
class Corpus:
    """Were the shards one file, tile i would span `edges[i]` to `edges[i + 1]`. Shard s starts at tile `firsts[s]`."""

    urls: list[str]
    firsts: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, shards: dict[str, np.ndarray]) -> "Corpus":
        """Make a corpus from each shard's tile sizes in bytes."""
        firsts = np.cumsum([0, *map(len, shards.values())])
        return cls(list(shards), firsts, np.concatenate([[0], *shards.values()]).cumsum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def fetch(self, tiles: np.ndarray) -> list[tuple[str, bytes]]:
        """Each tile's shard and JPEG. Neighbours are read together."""
        wanted, found = np.unique(tiles), dict[int, tuple[str, bytes]]()
        shards = np.searchsorted(self.firsts, wanted, "right") - 1
        for run in np.split(np.arange(len(wanted)), np.flatnonzero((np.diff(wanted) > 1) | (np.diff(shards) > 0)) + 1):
            url, base, start = (
                self.urls[shards[run[0]]],
                self.edges[self.firsts[shards[run[0]]]],
                self.edges[wanted[run[0]]],
            )
            data = storage.read_range(url, int(start - base), int(self.edges[wanted[run[-1]] + 1] - base))
            found |= {
                tile: (url, data[self.edges[tile] - start : self.edges[tile + 1] - start]) for tile in wanted[run]
            }
        return [found[tile] for tile in tiles]


def _decoded(url: str, data: bytes) -> np.ndarray:
    try:
        return simplejpeg.decode_jpeg(data)
    except ValueError:
        raise InputError(f"{url} is damaged. Delete it and run again.") from None


def batches(corpus: Corpus, order: Order, positions: Sequence[int], steps: range) -> Iterator[np.ndarray]:
    """Yield tiles [positions, S, S, 3] for each step. Threads read the next window, and decode the next batches."""
    ready: queue.Queue[np.ndarray | Exception] = queue.Queue(_BATCHES_AHEAD)
    stopped = threading.Event()

    def produce() -> None:
        with ThreadPoolExecutor(_READERS) as pool:

            def read(window: int) -> Iterator[list[tuple[str, bytes]]]:
                return pool.map(corpus.fetch, [order.lane(window, position) for position in positions])

            try:
                coming, lanes = read(steps.start // order.window), list[list[tuple[str, bytes]]]()
                for step in steps:
                    if not lanes or step % order.window == 0:
                        lanes, coming = list(coming), read(step // order.window + 1)
                    ready.put(np.stack([_decoded(*lane[step % order.window]) for lane in lanes]))
                    if stopped.is_set():
                        return
            except Exception as error:
                ready.put(error)

    threading.Thread(target=produce, daemon=True).start()
    try:
        for _ in steps:
            if isinstance(batch := ready.get(), Exception):
                raise batch
            yield batch
    finally:
        stopped.set()
        while not ready.empty():
            ready.get()
