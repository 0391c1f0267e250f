"""The driver's end of the stream: join each slide's pieces, publish its shards, and keep the books."""

from collections import Counter, defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from pulmo_ray.base.errors import PulmoError, SlideError
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.base.throttle import SaveThrottle
from pulmo_ray.features.assembly import Assembly
from pulmo_ray.features.ledger import REDONE, Entry, Ledger
from pulmo_ray.features.slide_table import save_all
from pulmo_ray.pipelines.extract.plan import SlideJob, attempt_of
from pulmo_ray.pipelines.extract.workers import Message

_WRITERS = 4
_SAVE_EVERY_S = 5


class Collector:
    def __init__(self, jobs: list[SlideJob], ledgers: dict[str, Ledger]) -> None:
        self.encoded = self._ended = 0
        self.seconds: dict[str, Counter[str]] = defaultdict(Counter)
        self._jobs = {job.source.slide_id: job for job in jobs}
        self._ledgers = ledgers
        self._notes: dict[str, tuple[str, ...]] = {}
        self._open = {(job.source.slide_id, name) for job in jobs for name in job.known}
        self._assemblies: dict[tuple[str, str], Assembly] = {}
        self._writers = ThreadPoolExecutor(_WRITERS)
        self._writes: deque[Future[None]] = deque()
        self._pace = SaveThrottle(_SAVE_EVERY_S)
        self._bar = progress_bar("extract", "tiles")
        # The tiles of slides that no reader has opened yet are estimated from their bytes.
        self._unseen_bytes = sum(job.source.size * len(job.known) for job in jobs)
        self._seen_bytes = self._seen_tiles = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        self._writers.shutdown()
        self._bar.close()
        with suppress(*([PulmoError] if failure else [])):
            self._save()
            self._wait_for_writes(0)

    def unfinished(self) -> list[SlideJob]:
        jobs = [
            replace(job, known={name: origin for name, origin in job.known.items() if (slide_id, name) in self._open})
            for slide_id, job in self._jobs.items()
        ]
        return [job for job in jobs if job.known]

    def try_next_readers(self) -> None:
        """Start the unfinished slides again, without the reader that crashed on them."""
        self._assemblies.clear()
        for job in self.unfinished():
            self._jobs[job.source.slide_id] = replace(job, source=job.source.with_next_reader())

    def fail_unfinished(self, reason: str) -> None:
        for key in sorted(self._open):
            self._end(key, Entry(status="failed", reason=reason))

    def take(self, message: Message) -> None:
        if not self.seconds:  # The rate leaves out the wait for workers.
            self._bar.unpause()
        self.seconds[message.slide_id].update(message.seconds)
        if message.notes:
            self._notes[message.slide_id] = message.notes
        for name, verdict in message.verdicts.items():
            if (message.slide_id, name) in self._open:
                self._end((message.slide_id, name), verdict, message.fingerprint)
        for name, piece in message.pieces.items():
            if (key := (message.slide_id, name)) not in self._open:
                continue
            if key not in self._assemblies:
                attempt = attempt_of(self._jobs[message.slide_id].source)
                self._ledgers[name].refuse_namesake(message.slide_id, attempt, message.fingerprint)
                self._assemblies[key] = Assembly(piece.info)
                self._count(message.slide_id, piece.info.tiles)
            self.encoded += len(piece.rows)
            try:
                self._assemblies[key].add(piece, *message.encoded.get(name, (None, "")))
                if self._assemblies[key].complete:
                    self._publish(key)
            except SlideError as error:
                self._end(key, Entry(status="failed", reason=str(error), reader=piece.info.reader, mpp=piece.info.mpp))
        self._wait_for_writes(2 * _WRITERS)
        expected = self._seen_tiles + round(self._unseen_bytes * self._seen_tiles / max(self._seen_bytes, 1))
        self._bar.total = max(expected, self.encoded, 1)
        self._bar.set_postfix_str(f"{self._ended:,}/{len(self._jobs):,} slides", refresh=False)
        self._bar.update(self.encoded - self._bar.n)
        self._pace.when_due(self._save)

    def _count(self, slide_id: str, tiles: int) -> None:
        size = self._jobs[slide_id].source.size
        self._unseen_bytes -= size
        self._seen_bytes += size
        self._seen_tiles += tiles

    def _close(self, key: tuple[str, str]) -> None:
        self._open.remove(key)
        self._ended += not any((key[0], name) in self._open for name in self._ledgers)

    def _publish(self, key: tuple[str, str]) -> None:
        shard = self._assemblies[key].shard()
        del self._assemblies[key]
        self._close(key)
        (slide_id, name), ledger = key, self._ledgers[key[1]]
        job, reasons = self._jobs[slide_id], list(self._notes.get(slide_id, ()))
        before = ledger.entries.get(slide_id)
        was_empty = before is not None and before.status == "empty" and ledger.is_outdated(slide_id)
        if was_empty or (name in job.footprints and job.known[name] == shard.info.origin):
            reasons.append(REDONE)
        self._writes.append(self._writers.submit(ledger.publish, shard, attempt_of(job.source), "; ".join(reasons)))

    def _end(self, key: tuple[str, str], verdict: Entry, fingerprint: str | None = None) -> None:
        self._close(key)
        source = self._jobs[key[0]].source
        if self._assemblies.pop(key, None) is None:
            self._unseen_bytes -= source.size
        self._ledgers[key[1]].note(
            source.slide_id, verdict.model_copy(update={"attempt": attempt_of(source)}), fingerprint
        )

    def _wait_for_writes(self, leave: int) -> None:
        while self._writes and (len(self._writes) > leave or self._writes[0].done()):
            self._writes.popleft().result()

    def _save(self) -> None:
        save_all(self._ledgers.values())
