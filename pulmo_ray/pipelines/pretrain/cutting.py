"""Cut one slide, or a group of plain patches, into shuffled shards. This runs on Ray's workers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, read_document, write_document
from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import TissueSettings, Transform
from pulmo_ray.dino.corpus import compress
from pulmo_ray.slides.grid import TileGrid, tile_geometry
from pulmo_ray.slides.opened import OpenedSlide, opened
from pulmo_ray.slides.sources import Source

FORMAT = Format(1)
_SHARD_TILES, _LARGEST_PATCH_PX = 4096, 2048


@dataclass(frozen=True)
class Item:
    """Sources whose tiles are cut together.

    Its shards are `<url>-<n>.jpegs`. `<url>.json` is written after them, and vouches for them.
    """

    url: str
    sources: tuple[Source, ...]
    is_patches: bool


@dataclass
class Cut:
    """An item that has been cut.

    `slides` has the id, path, fingerprint, tiles and reason of each source; `sizes` each shard's tiles in bytes.
    """

    url: str
    slides: list[tuple[str, str, str | None, int, str]] = field(default_factory=list)
    sizes: list[np.ndarray] = field(default_factory=list)

    @property
    def shards(self) -> dict[str, np.ndarray]:
        return {f"{self.url}-{number}.jpegs": sizes for number, sizes in enumerate(self.sizes)}

    @property
    def tiles(self) -> int:
        return sum(map(len, self.sizes))

    @classmethod
    def read(cls, url: str) -> "Cut | None":
        document = read_document(f"{url}.json", FORMAT)
        return cls(url, document["slides"], [np.array(s, np.int32) for s in document["sizes"]]) if document else None


@dataclass(frozen=True)
class Cutter:
    """All that decides an item's tiles."""

    transform: Transform
    tile_um: float | None
    tissue: TissueSettings
    cap: int | None

    def grid(self, slide: OpenedSlide) -> TileGrid:
        grid = slide.grid(*tile_geometry(slide.slide, slide.scale[0], self.tile_um, self.transform.resize))
        if self.cap is None or len(grid) <= self.cap:
            return grid
        rows = np.sort(_rng(slide.fingerprint).choice(len(grid), self.cap, replace=False))
        return replace(grid, x=grid.x[rows], y=grid.y[rows], tissue=grid.tissue[rows])

    def count(self, source: Source, cache_gb: float) -> int:
        with opened(source, self.tissue, cache_gb) as slide:
            return len(self.grid(slide))

    def cut(self, item: Item, cache_gb: float, skip_readers: int = 0) -> Iterator[Cut]:
        from pulmo_ray.base.devices import prepare_process

        prepare_process(threads=1)
        cut = Cut(item.url)
        sources = [replace(source, skip_readers=skip_readers) for source in item.sources]
        tiles = (jpeg for source in sources for jpeg in self._tiles(source, item.is_patches, cache_gb, cut))
        while shard := list(islice(tiles, _SHARD_TILES)):
            shard = [shard[row] for row in np.random.default_rng(len(shard)).permutation(len(shard))]
            storage.write(f"{item.url}-{len(cut.sizes)}.jpegs", b"".join(shard))
            cut.sizes.append(np.array(list(map(len, shard)), np.int32))
        if item.is_patches or cut.slides[0][2]:  # A slide that failed is tried again by the next run.
            write_document(f"{item.url}.json", FORMAT, slides=cut.slides, sizes=[s.tolist() for s in cut.sizes])
        else:
            cut.sizes = []
        yield cut

    def _tiles(self, source: Source, is_patch: bool, cache_gb: float, cut: Cut) -> Iterator[bytes]:
        from pulmo_ray.slides.tiles import read_tiles

        count = 0
        try:
            with opened(source, self.tissue, cache_gb) as slide:
                grid = _whole(slide) if is_patch else self.grid(slide)
                for batch in read_tiles(slide.slide, grid, [self.transform], 64):
                    count += len(batch.rows)
                    yield from map(compress, batch.views[0])
                reason = "" if count else "no tile can be decoded" if len(grid) else slide.why_empty(grid.tile_px)
                cut.slides.append((source.slide_id, source.url, slide.fingerprint, count, reason))
        except SlideError as error:
            cut.slides.append((source.slide_id, source.url, None, 0, str(error)))


def _rng(fingerprint: str) -> np.random.Generator:
    return np.random.default_rng(int(fingerprint[:16], 16))


def _whole(patch: OpenedSlide) -> TileGrid:
    """The central square."""
    width, height = patch.slide.size
    if (side := min(width, height)) > _LARGEST_PATCH_PX:
        raise SlideError(f"{width:,} x {height:,} px is too large for a patch. To tile it, give its scale with --mpp")
    return TileGrid(side, 0, np.array([(width - side) // 2]), np.array([(height - side) // 2]), np.ones(1))
