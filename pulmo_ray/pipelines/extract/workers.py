"""The two stages that run on Ray's workers, and the messages that they send."""

import importlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import Origin, Recipe, ShardInfo
from pulmo_ray.encoders.resolve import Encoder
from pulmo_ray.features.assembly import Piece
from pulmo_ray.features.ledger import KEPT, Entry
from pulmo_ray.pipelines.extract.plan import SlideJob
from pulmo_ray.pipelines.runtime.resources import Layout
from pulmo_ray.pipelines.runtime.shared_weights import SharedWeights

if TYPE_CHECKING:
    from pulmo_ray.slides.opened import OpenedSlide


@dataclass(frozen=True)
class Message:
    """News of one slide, per recipe: a `verdict` that ends it, or a piece of it, first as tiles, then encoded.

    `seconds` is what each stage spent on this message.
    """

    slide_id: str
    verdicts: dict[str, Entry] = field(default_factory=dict)
    pieces: dict[str, Piece] = field(default_factory=dict)
    tiles: dict[str, np.ndarray] = field(default_factory=dict)
    encoded: dict[str, tuple[np.ndarray, str]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    fingerprint: str | None = None
    notes: tuple[str, ...] = ()


def read_job(
    job: SlideJob, recipes: dict[str, Recipe], batch: int, cache_gb: float, exact: bool = False
) -> Iterator[Message]:
    from pulmo_ray.base.devices import prepare_process
    from pulmo_ray.slides.opened import opened

    prepare_process(threads=1)
    wanted = {name: recipes[name] for name in job.known}
    tissue = next(iter(wanted.values())).tissue
    assert tissue
    reader = mpp = None
    started = time.perf_counter()
    try:
        with opened(job.source, tissue, cache_gb) as slide:
            reader = slide.slide.reader
            mpp = slide.scale[0]
            for message in _read_slide(slide, job, wanted, batch, exact):
                seconds = {"read" if message.tiles else "tissue": time.perf_counter() - started}
                yield replace(message, seconds=seconds, fingerprint=slide.fingerprint)
                started = time.perf_counter()
    except SlideError as error:
        verdict = Entry(status="failed", reason=str(error), reader=reader, mpp=mpp)
        yield Message(job.source.slide_id, dict.fromkeys(wanted, verdict))


def warm_reader(read: Callable[[SlideJob], Iterator[Message]]) -> Callable[[SlideJob], Iterator[Message]]:
    """Import now what the first slide would wait for."""
    importlib.import_module("pulmo_ray.slides.tiles")
    importlib.import_module("pulmo_ray.slides.opened")
    return read


def _read_slide(
    opened: "OpenedSlide", job: SlideJob, recipes: dict[str, Recipe], batch: int, exact: bool
) -> Iterator[Message]:
    from pulmo_ray.slides.grid import tile_geometry
    from pulmo_ray.slides.tiles import read_tiles

    slide, slide_id, (mpp, mpp_source) = opened.slide, job.source.slide_id, opened.scale
    origin = Origin(fingerprint=opened.fingerprint, mask=opened.mask_fingerprint, mpp=mpp)
    # Encoders whose tiles have one size and level share a decode.
    groups = defaultdict(dict)  # type: ignore[var-annotated]
    for name, recipe in recipes.items():
        assert recipe.transform
        if job.known[name] == origin and name not in job.footprints:  # Touched, moved or copied, but the same.
            yield Message(slide_id, {name: Entry(status="done")})
            continue
        try:
            groups[*tile_geometry(slide, mpp, recipe.tile_um, recipe.transform.resize), recipe.tissue][name] = recipe
        except SlideError as error:
            yield Message(slide_id, {name: Entry(status="failed", reason=str(error), reader=slide.reader, mpp=mpp)})

    for (tile_px, level, tissue), group in groups.items():
        opened.use(tissue)
        grid = opened.grid(tile_px, level)
        for name in job.footprints.keys() & group.keys():
            if job.known[name] == origin and job.footprints[name].is_close_to(grid):
                del group[name]
                yield Message(slide_id, {name: Entry(status="done", reason=KEPT)})
        if not group:
            continue
        if not len(grid):
            verdict = Entry(status="empty", reason=opened.why_empty(tile_px), reader=slide.reader, mpp=mpp)
            yield Message(slide_id, dict.fromkeys(group, verdict))
            continue
        yield Message(slide_id, notes=slide.notes)  # Marks the end of the time for finding tissue.
        infos = {
            name: ShardInfo(
                **origin.model_dump(),
                slide_id=slide_id,
                recipe=recipe,
                tiles=len(grid),
                mpp_source=mpp_source,
                tile_px=tile_px,
                level=level,
                width=slide.size[0],
                height=slide.size[1],
                bounds=slide.bounds,
                scanner=slide.scanner,
                reader=slide.reader,
            )
            for name, recipe in group.items()
        }
        for tiles in read_tiles(slide, grid, [recipe.transform for recipe in group.values()], batch, job.part, exact):
            corners = np.column_stack([grid.x[tiles.rows], grid.y[tiles.rows]])
            place = (tiles.rows, corners, grid.tissue[tiles.rows], tiles.damaged)
            pieces = {name: Piece(info, *place) for name, info in infos.items()}
            yield Message(slide_id, pieces=pieces, tiles=dict(zip(group, tiles.views, strict=True)))


class EncodeTiles:
    """An actor that holds every encoder of the run. `shared_weights` are by the digest of the weights."""

    def __init__(
        self,
        encoders: dict[str, Encoder],
        shared_weights: dict[str, SharedWeights],
        layout: Layout,
        precision: str,
        compile: str,
    ) -> None:
        from pulmo_ray.base.devices import prepare_process
        from pulmo_ray.encoders.embedder import Embedder

        prepare_process(layout.threads)
        self._weights, loaded = ExitStack(), {}
        for encoder in encoders.values():
            if (encoder.spec.name, encoder.digest) not in loaded:
                here = replace(encoder, files=self._weights.enter_context(shared_weights[encoder.digest].received()))
                loaded[encoder.spec.name, encoder.digest] = Embedder(here, layout.device, precision, compile)
        self._embedders = {name: loaded[encoder.spec.name, encoder.digest] for name, encoder in encoders.items()}

    def __call__(self, message: Message) -> Message:
        verdicts, encoded, started = dict(message.verdicts), {}, time.perf_counter()
        for name, tiles in message.tiles.items():
            if len(tiles):
                try:
                    encoded[name] = (self._embedders[name](tiles), self._embedders[name].precision)
                except SlideError as error:
                    verdicts[name] = Entry(status="failed", reason=str(error))
        seconds = message.seconds | {"encode": time.perf_counter() - started}
        return replace(message, verdicts=verdicts, tiles={}, encoded=encoded, seconds=seconds)
