"""The tile shards to pretrain on, written once."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.errors import CRASHED, InputError, SlideError, format_list
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.base.names import PICTURE_SUFFIXES
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.config.pretrain import PretrainConfig
from pulmo_ray.encoders.catalogue import EncoderSpec
from pulmo_ray.pipelines.pretrain.cutting import Cut, Cutter, Item
from pulmo_ray.pipelines.runtime.paths import require_visible
from pulmo_ray.pipelines.runtime.resources import readers_alone
from pulmo_ray.pipelines.runtime.stream import stream
from pulmo_ray.slides.sources import MAX_READERS, Source

_GROUPED_PATCHES = 256


class Tiles:
    """The tiles of a pretraining run. `cuts` has the items that are done, by their `url`."""

    def __init__(self, sources: list[Source], spec: EncoderSpec, config: PretrainConfig) -> None:
        self.config, self.folder = config, config.tiles or storage.join(config.out, "tiles")
        # Tiles that an earlier tissue finder chose still serve, and a run that has begun must go on with them.
        tissue = config.tissue.unversioned
        self.cutter = Cutter(spec.transform, config.field_of_view(spec.tile_um), tissue, config.tiles_per_slide)
        kinds: dict[bool, list[Source]] = {False: [], True: []}
        for source in sorted(sources, key=lambda source: (source.slide_id, source.url)):
            is_bare = source.url.lower().endswith(PICTURE_SUFFIXES) and not (source.mpp or source.fallback_mpp)
            kinds[config.patches or is_bare].append(source)
        groups = -(-len(kinds[True]) // _GROUPED_PATCHES)
        self.items = [self._item([source], False) for source in kinds[False]]
        self.items += [self._item(kinds[True][start::groups], True) for start in range(groups)]
        sizes = {file.url: file.size for file in storage.list_files(self.folder)}
        with ThreadPoolExecutor(32) as pool:
            found = pool.map(Cut.read, [item.url for item in self.items if f"{item.url}.json" in sizes])
        self.cuts = {c.url: c for c in found if c and all(sizes.get(u) == s.sum() for u, s in c.shards.items())}

    def _item(self, sources: list[Source], is_patches: bool) -> Item:
        key = format_1_key(self.cutter, is_patches, [(source.slide_id, source.stamp) for source in sources])
        return Item(storage.join(self.folder, key[:32]), tuple(sources), is_patches)

    def unfinished(self) -> list[Item]:
        return [item for item in self.items if item.url not in self.cuts]

    def keep_out(self, failed: dict[str, Any]) -> None:
        """Keep the slides that failed out of a run that has begun, since their tiles would change every batch."""
        self.cuts |= {url: Cut(url, slides) for url, slides in failed.items()}

    def allowed(self, barred: frozenset[str]) -> list[Cut]:
        """List the cuts in order, without any that has a slide whose fingerprint is `barred`."""
        cuts = [self.cuts[item.url] for item in self.items]
        return [cut for cut in cuts if not any(content in barred for _, _, content, _, _ in cut.slides)]

    def require_a_batch(self) -> None:
        """Opens slides here until there are enough, which is mostly the first."""
        count, failures = sum(cut.tiles for cut in self.cuts.values()), []
        for item in self.unfinished():
            if item.is_patches:
                count += len(item.sources)
            elif count < self.config.batch:
                try:
                    count += self.cutter.count(item.sources[0], self.config.cache_gb)
                except SlideError as error:
                    failures.append(f"{item.sources[0].slide_id}: {error}")
        if count < self.config.batch:
            raise InputError(
                f"{self.config.slides} gives {count:,} tiles, too few for one batch of {self.config.batch:,}. "
                f"Lower --batch, or add slides.{(f' These failed: {format_list(failures, 3)}.' if failures else '')}"
            )

    def cut(self) -> None:
        if not (items := self.unfinished()):
            return
        require_visible(file for item in items for source in item.sources for file in source.files)
        remote = any(storage.is_remote(item.sources[0].url) for item in items)
        read = partial(self.cutter.cut, cache_gb=self.config.cache_gb)
        with progress_bar("tiles", "files", sum(len(item.sources) for item in items)) as bar:
            for skipped in range(MAX_READERS):
                for cut in stream(self.unfinished, partial(read, skip_readers=skipped), readers_alone(remote)):
                    bar.update(len(cut.slides) * (cut.url not in self.cuts))
                    self.cuts[cut.url] = cut
        for item in self.unfinished():
            self.cuts[item.url] = Cut(item.url, [(s.slide_id, s.url, None, 0, CRASHED) for s in item.sources])
