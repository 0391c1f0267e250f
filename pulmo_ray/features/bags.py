"""A store's slides as bags: decoded from Parquet once per node, then memory-mapped from a capped cache."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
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
    """Opens each sample's bag by its number. `slides[i]` are the shards of sample i, with tiles of `tile_um[i]`."""

    slides: Sequence[Sequence[File]]
    cache_gb: float
    width: int | None = None
    tile_um: Sequence[float | None] = ()
    _kept: dict[int, Bag] = field(default_factory=dict)
    _kept_bytes: int = 0

    def __call__(self, sample: int) -> Bag:
        if sample in self._kept:
            return self._kept[sample]
        bag = replace(
            _joined([self._open(file) for file in self.slides[sample]]),
            tile_um=self.tile_um[sample] if self.tile_um else None,
        )
        if (size := bag.embeddings.nbytes) <= _SMALL_BYTES and self._kept_bytes + size <= _KEPT_BYTES:
            self._kept[sample] = replace(bag, embeddings=np.array(bag.embeddings))
            self._kept_bytes += size
        return bag

    def _open(self, file: File) -> Bag:
        def decode(folder: Path) -> None:
            try:
                shard = read_shard(file.url)
            except SlideError as error:
                raise InputError(f"{error}.") from error
            if self.width not in (None, shard.embeddings.shape[1]):
                raise InputError(
                    f"{file.url} has {shard.embeddings.shape[1]} values a tile, and other slides have {self.width}. "
                    "Delete it, and extract or import that slide again."
                )
            np.save(folder / "embeddings.npy", shard.embeddings)
            if (cells := _cells(shard)) is not None:
                np.save(folder / "cells.npy", cells)

        # A mapping outlives its file, so the entry need not stay held.
        with NodeCache("bags", self.cache_gb).hold(repr(file), file.size, decode) as folder:
            cells = np.load(folder / "cells.npy") if (folder / "cells.npy").exists() else None
            return Bag(np.load(folder / "embeddings.npy", mmap_mode="c"), cells)


def _cells(shard: Shard) -> np.ndarray | None:
    if shard.corners is None or not shard.info.tile_px:
        return None
    return (shard.corners // shard.info.tile_px).astype(np.int32)


def bag_of(shards: list[Shard]) -> Bag:
    return replace(_joined([Bag(shard.embeddings, _cells(shard)) for shard in shards]), tile_um=shards[0].info.tile_um)


def _joined(parts: list[Bag]) -> Bag:
    """Slides lie one below another."""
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
