"""Slides to shards under any number of recipes, for `extract` and for `predict`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.errors import CRASHED
from pulmo_ray.base.executor import Workers
from pulmo_ray.base.records import Recipe
from pulmo_ray.config.slides import EncodeOptions
from pulmo_ray.encoders.resolve import Encoder
from pulmo_ray.features.ledger import Ledger
from pulmo_ray.features.provenance import Provenance, write_provenance
from pulmo_ray.features.slide_table import save_all
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.extract.collector import Collector
from pulmo_ray.pipelines.extract.plan import SlideJob, divide, plan_jobs, with_footprints
from pulmo_ray.pipelines.extract.workers import EncodeTiles, Message, read_job, warm_reader
from pulmo_ray.pipelines.runtime.nodes import find_workers
from pulmo_ray.pipelines.runtime.paths import require_visible
from pulmo_ray.pipelines.runtime.resources import Layout, plan_layout
from pulmo_ray.pipelines.runtime.session import is_small_job, ray_session
from pulmo_ray.pipelines.runtime.shared_weights import SharedWeights
from pulmo_ray.pipelines.runtime.stream import stream
from pulmo_ray.pipelines.runtime.warm import warm_pool
from pulmo_ray.slides.sources import MAX_READERS, Source, are_few

# The most tiles to a message. On a CPU a large encoder gets fewer, so that none waits long for another at the end.
MESSAGE_TILES = {"cpu": 64, "cuda": 512}
_MESSAGE_WORK = 2e9
_MOST_THREADS = 8
# Compiling takes up to a minute, which this many bytes of slides to each encoder repay.
_COMPILE_FROM_BYTES = {"cpu": 500e6, "cuda": 20e9}
Streamer = Callable[[Callable[[], Sequence[SlideJob]]], Iterator[Message]]


class Extraction:
    """The extraction of slides into one or more stores.

    `seconds` has, for each slide that was worked on, the time of each stage, summed over workers.
    """

    def __init__(self, options: EncodeOptions) -> None:
        self.options = options
        self.encoders: dict[str, Encoder] = {}
        self.ledgers: dict[str, Ledger] = {}
        self.seconds: dict[str, Counter[str]] = {}
        self._warm: tuple[Streamer, int] | None = None

    def add(self, name: str, encoder: Encoder, recipe: Recipe, store: Store) -> None:
        self.encoders[name], self.ledgers[name] = encoder, Ledger(store, recipe)
        if encoder.folder:
            write_provenance(store, recipe, Provenance(encoder.folder, encoder.seen, encoder.spec.pretrained_on))

    def run(self, sources: list[Source]) -> int:
        """Extract what the stores lack, and return the number of tiles encoded."""
        jobs = plan_jobs(sources, self.ledgers, self.options.precision)
        if not self._warm:
            save_all(self.ledgers.values())  # Also finds out now whether the stores can be written.
        if not jobs:
            return 0
        if any(ledger.is_outdated(job.source.slide_id) for job in jobs for ledger in self.ledgers.values()):
            with ThreadPoolExecutor(16) as pool:
                jobs = list(pool.map(partial(with_footprints, ledgers=self.ledgers), jobs))
        slide_bytes = sum(source.size for source in sources)
        with ray_session(self.options.address, are_few(sources)), Collector(jobs, self.ledgers) as collector:
            streamer, readers = self._warm or self._cold(jobs, slide_bytes)
            for _ in range(MAX_READERS):
                for message in streamer(lambda: divide(collector.unfinished(), readers)):
                    collector.take(message)
                collector.try_next_readers()
            collector.fail_unfinished(CRASHED)
        self.seconds |= collector.seconds
        return collector.encoded

    @contextmanager
    def kept_warm(self, workers: Workers) -> Iterator[None]:
        """Keep the same readers and encoders for every run within this block."""
        fixed = Workers(workers.device, workers.nodes)
        # Small messages, so that no encoder waits long for another at the end of a slide.
        read, layout, encode = self._stages(list(self.encoders), fixed, 10**8 * workers.cpus, False, 4)
        with warm_pool(partial(warm_reader, read), layout, encode) as pool:
            self._warm = pool.stream, layout.readers or 1
            try:
                yield
            finally:
                self._warm = None

    def _cold(self, jobs: list[SlideJob], slide_bytes: int) -> tuple[Streamer, int]:
        """Plan new readers and encoders.

        `slide_bytes` counts finished slides too: a resumed run must compute as the first did, to the last bit.
        """
        workers = find_workers(self.options.device)
        require_visible(file for job in jobs for file in job.source.files)
        names = [name for name in self.encoders if any(name in job.known for job in jobs)]
        remote = any(storage.is_remote(job.source.url) for job in jobs)
        read, layout, encode = self._stages(names, workers, slide_bytes, remote)
        readers = layout.readers or workers.cpus
        message_bytes = MESSAGE_TILES[layout.device] * sum(3 * self.encoders[n].spec.transform.size ** 2 for n in names)
        queue_bytes = message_bytes * 8 * (layout.encoders + readers) if layout.encoders else None
        return partial(stream, read=read, layout=layout, make_actor=encode, queue_bytes=queue_bytes), readers

    def _stages(
        self, names: list[str], workers: Workers, slide_bytes: int, remote: bool, finer: int = 1
    ) -> tuple[Any, Layout, Any]:
        options, encoders = self.options, {name: self.encoders[name] for name in names}
        files = {encoder.digest: encoder.files for encoder in encoders.values()}
        shared_weights = {digest: SharedWeights.of(paths, digest) for digest, paths in files.items()}
        weight_bytes = sum(own.size for own in shared_weights.values())
        weight_bytes += sum(len(encoder.module or b"") for encoder in encoders.values())
        layout = plan_layout(workers, weight_bytes, slide_bytes, remote)
        if is_small_job():  # One encoder has all the cores.
            layout = replace(layout, encoders=1, threads=min(workers.cpus, _MOST_THREADS))
        is_long = slide_bytes / (layout.encoders or max(workers.gpus, 1)) > _COMPILE_FROM_BYTES[layout.device]
        compile = "off" if options.compile == "auto" and not is_long else options.compile
        tiles = MESSAGE_TILES[layout.device] // finer
        while layout.device == "cpu" and tiles * weight_bytes > _MESSAGE_WORK and tiles >= 8 * layout.threads:
            tiles //= 2
        read = partial(
            read_job,
            recipes={name: ledger.recipe for name, ledger in self.ledgers.items()},
            batch=tiles,
            cache_gb=options.cache_gb,
            exact=options.precision == "fp32",
        )
        return read, layout, partial(EncodeTiles, encoders, shared_weights, layout, options.precision, compile)
