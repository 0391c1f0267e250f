"""Which slides are left to extract, and how they are divided among the readers."""

import math
from dataclasses import dataclass, field, replace

from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import Origin
from pulmo_ray.features.ledger import Attempt, Entry, Ledger
from pulmo_ray.features.shard import read_corners
from pulmo_ray.slides.grid import Footprint
from pulmo_ray.slides.sources import Source

_MIN_PART_BYTES = 16 * 2**20


@dataclass(frozen=True)
class SlideJob:
    """A slide, or a part of one, to extract.

    `known` has the encoders to run, each with the origin of the shard that it has already, if any.

    `footprints` has the tiles of those shards that an earlier tissue finder chose.
    """

    source: Source
    known: dict[str, Origin | None]
    part: tuple[int, int] = (0, 1)
    footprints: dict[str, Footprint] = field(default_factory=dict)


def attempt_of(source: Source) -> Attempt:
    return Attempt(path=source.url, bytes=source.size, stamp=source.stamp)


def plan_jobs(sources: list[Source], ledgers: dict[str, Ledger], precision: str) -> list[SlideJob]:
    jobs = []
    for source in sources:
        attempt = attempt_of(source)
        known: dict[str, Origin | None] = {}
        for name, ledger in ledgers.items():
            entry = ledger.entries.get(source.slide_id) or Entry(status="failed")
            if source.files:
                ledger.refuse_namesake(source.slide_id, attempt)
            if entry.shard and precision not in ("auto", entry.shard.precision) and entry.shard.precision != "fp32":
                known[name] = None
            elif not ledger.has_settled(source.slide_id, attempt):
                known[name] = entry.shard.origin if entry.shard else None
        if known:
            jobs.append(SlideJob(source, known))
    return jobs


def with_footprints(job: SlideJob, ledgers: dict[str, Ledger]) -> SlideJob:
    """Add the tiles that an earlier tissue finder chose, so that a reader can tell whether they still serve."""
    slide_id, known, footprints = job.source.slide_id, dict(job.known), {}
    for name in job.known:
        ledger = ledgers[name]
        if known[name] and ledger.is_outdated(slide_id) and (shard := ledger.entries[slide_id].shard):
            try:
                corners = read_corners(ledger.store.shard_url(ledger.encoder, slide_id), shard.bytes)
                footprints[name] = Footprint.of(corners)
            except SlideError:
                known[name] = None
    return replace(job, known=known, footprints=footprints)


def divide(jobs: list[SlideJob], readers: int) -> list[SlideJob]:
    """Order and split the slides for the readers.

    Largest first, so that the run does not end on a long one. A slide over one reader's share is split.
    """
    share = max(sum(job.source.size for job in jobs) / max(readers, 1), _MIN_PART_BYTES)
    parts = []
    for job in sorted(jobs, key=lambda job: -job.source.size):
        count = max(math.floor(job.source.size / share + 0.5), 1)
        parts += [replace(job, part=(index, count)) for index in range(count)]
    return parts
