"""Which slides are left to extract, and how they are divided among the readers."""

import math
from dataclasses import dataclass, replace

from pulmo_ray.base.records import Origin
from pulmo_ray.features.ledger import Attempt, Entry, Ledger
from pulmo_ray.slides.sources import Source

_MIN_PART_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Job:
    """`known` has the encoders to run, each with the origin of the shard that it has already, if any."""

    source: Source
    known: dict[str, Origin | None]
    part: tuple[int, int] = (0, 1)


def attempt_of(source: Source) -> Attempt:
    return Attempt(path=source.url, bytes=source.size, stamp=source.stamp)


def plan_jobs(sources: list[Source], ledgers: dict[str, Ledger], precision: str) -> list[Job]:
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
            jobs.append(Job(source, known))
    return jobs


def divide(jobs: list[Job], readers: int) -> list[Job]:
    """Largest first, so that the run does not end on a long one. A slide over one reader's share is split."""
    share = max(sum(job.source.size for job in jobs) / max(readers, 1), _MIN_PART_BYTES)
    parts = []
    for job in sorted(jobs, key=lambda job: -job.source.size):
        count = max(math.floor(job.source.size / share + 0.5), 1)
        parts += [replace(job, part=(index, count)) for index in range(count)]
    return parts
