"""A store's slides as bags: decoded from Parquet once per node, then memory-mapped from a capped cache."""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pulmo_ray.base.cache import NodeCache
from pulmo_ray.base.errors import InputError, SlideError, format_list, pluralize
from pulmo_ray.base.records import Bag, ShardInfo
from pulmo_ray.base.storage import File
from pulmo_ray.features.ledger import failed_slides
from pulmo_ray.features.shard import Shard, read_contents, read_shard
from pulmo_ray.features.store import Store, read_infos

# Opening a small bag takes as long as training on it, so this many bytes of them stay in memory.
_KEPT_BYTES, _SMALL_BYTES = 2**28, 2**21


def usable_shards(store: Store, encoder: str, files: dict[str, File]) -> tuple[dict[str, ShardInfo], list[str]]:
    """The shards' metadata, all of one recipe, and notes. A slide that has since failed may have changed."""
    stale = failed_slides(store, encoder) & files.keys()
    infos = {}
    for name, info in read_infos({name: file for name, file in files.items() if name not in stale}).items():
        if isinstance(info, SlideError):
            raise InputError(f"{info}.")
        infos[name] = info
        next(iter(infos.values())).recipe.require_same(
            info.recipe, files[name].url, "Keep each recipe in its own store."
        )
    if not infos:
        raise InputError(f"{store.url}: every slide of {encoder} failed when last extracted. See its slides.csv.")
    if not stale:
        return infos, []
    return infos, [
        f"Left out {pluralize(len(stale), 'slide')} whose last extraction failed: {format_list(sorted(stale), 3)}."
    ]


def slide_contents(files: dict[str, File], infos: dict[str, ShardInfo]) -> dict[str, set[str]]:
    """For each slide in `infos`, the hashes by which it is known."""
    try:
        with ThreadPoolExecutor(4) as pool:
            return dict(
                zip(infos, pool.map(lambda name: read_contents(files[name].url, infos[name]), infos), strict=True)
            )
    except SlideError as error:
        raise InputError(f"{error}.") from error


@dataclass
class Bags:
    """Opens each sample's bag by its number. `slides[i]` are the shards of sample i, with tiles of `tile_um[i]`.

    Of a cohort that is larger than the cache, a fixed part is cached and the rest is decoded each time. Otherwise
    each bag would push out one that is needed sooner. With `may_grow`, the cache is sized to the disk.
    """

    slides: Sequence[Sequence[File]]
    cache_gb: float
    width: int | None = None
    tile_um: Sequence[float | None] = ()
    may_grow: bool = False
    _kept: dict[int, Bag] = field(default_factory=dict)
    _kept_bytes: int = 0

    def __call__(self, sample: int) -> Bag:
        if sample in self._kept:
            return self._kept[sample]
        read = self._mapped if sample < self._cached_samples else self._decoded
        tile_um = self.tile_um[sample] if self.tile_um else None
        bag = replace(_joined([read(file) for file in self.slides[sample]]), tile_um=tile_um)
        if (size := bag.embeddings.nbytes) <= _SMALL_BYTES and self._kept_bytes + size <= _KEPT_BYTES:
            self._kept[sample] = replace(bag, embeddings=np.array(bag.embeddings))
            self._kept_bytes += size
        return bag

    @cached_property
    def _cache(self) -> NodeCache:
        return (NodeCache.sized_to_disk if self.may_grow else NodeCache)("bags", self.cache_gb)

    @cached_property
    def _cached_samples(self) -> int:
        ends = np.cumsum([sum(file.size for file in files) for files in self.slides])
        return int((ends <= self._cache.lasting_bytes).sum())

    def _decoded(self, file: File) -> Bag:
        try:
            shard = read_shard(file.url)
        except SlideError as error:
            raise InputError(f"{error}.") from error
        if self.width not in (None, shard.embeddings.shape[1]):
            raise InputError(
                f"{file.url} has {shard.embeddings.shape[1]} values a tile, and other slides have {self.width}. "
                "Delete it, and extract or import that slide again."
            )
        return Bag(shard.embeddings, _cells(shard))

    def _mapped(self, file: File) -> Bag:
        def save(folder: Path) -> None:
            bag = self._decoded(file)
            np.save(folder / "embeddings.npy", bag.embeddings)
            if bag.cells is not None:
                np.save(folder / "cells.npy", bag.cells)

        # A mapping outlives its file, so the entry need not stay held.
        with self._cache.hold(repr(file), file.size, save) as folder:
            cells = np.load(folder / "cells.npy") if (folder / "cells.npy").exists() else None
            embeddings = np.load(folder / "embeddings.npy", mmap_mode="c")
        embeddings.base.madvise(mmap.MADV_WILLNEED)  # The disk reads it while the bag before is in use.
        return Bag(embeddings, cells)


def _cells(shard: Shard) -> np.ndarray | None:
    if shard.corners is None or not shard.info.tile_px:
        return None
    return (shard.corners // shard.info.tile_px).astype(np.int32)


def bag_of(shards: list[Shard]) -> Bag:
    return replace(_joined([Bag(shard.embeddings, _cells(shard)) for shard in shards]), tile_um=shards[0].info.tile_um)


def _joined(parts: list[Bag]) -> Bag:
    """Join slides into one bag, in which they lie one below another."""
    if len(parts) == 1:
        return parts[0]
    cells, top = [], 0
    for part in parts:
        if part.cells is not None:
            cells.append(part.cells + np.array([0, top], np.int32))
            top = cells[-1][:, 1].max() + 2
    return Bag(
        np.concatenate([p.embeddings for p in parts]), np.concatenate(cells) if len(cells) == len(parts) else None
    )
