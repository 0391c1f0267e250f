"""A lock on an output folder, on a disk or in a bucket.

A process writes a claim of its own and then lists the others' claims. It holds the lock once it sees no rival, so
of two processes at least one sees the other. That needs nothing of the storage but listings that are up to date.
The holder then rewrites a heartbeat file, by which other machines can tell that it is alive.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import psutil

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, read_document, write_document
from pulmo_ray.base.errors import InputError, PulmoError
from pulmo_ray.base.outcome import say
from pulmo_ray.base.records import Record

FORMAT = Format(1)
BOOKKEEPING = ".pulmo"
HEARTBEAT_S, SILENT_S = 4.0, 30.0
_POLL_S = 0.05


class Share(Record):
    """A part of a folder. Two processes may write other `items` of one `group`, if their `terms` are the same."""

    group: str
    terms: str = ""
    items: frozenset[str]

    def overlaps(self, other: "Share") -> bool:
        return self.group == other.group and (self.terms != other.terms or not self.items.isdisjoint(other.items))


class Claim(Record):
    """Who wants a folder. Without `shares`, it wants all of it."""

    command: str
    shares: list[Share]
    host: str
    machine: str
    pid: int
    started: float

    def conflicts_with(self, other: "Claim") -> bool:
        if not self.shares or not other.shares:
            return True
        return any(ours.overlaps(theirs) for ours in self.shares for theirs in other.shares)


# This process's claims, by their path.
_own_claims: dict[str, Claim] = {}


def _machine() -> str:
    """A name for the space in which process ids are unique: this boot of this host, or of this container."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time()}"


def _health(name: str, claim: Claim) -> Literal["alive", "dead", "unknown"]:
    if claim.machine != _machine():
        return "unknown"
    if claim.pid == os.getpid():
        return "alive" if name in _own_claims else "dead"
    try:
        process = psutil.Process(claim.pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return "dead"
        return "alive" if process.create_time() == claim.started else "unknown"
    except psutil.NoSuchProcess:
        return "dead"
    except psutil.AccessDenied:
        return "unknown"


class _Lock:
    def __init__(self, folder: str, claim: Claim) -> None:
        self.folder, self.claim = folder, claim
        self.name = uuid.uuid4().hex
        # For each rival: its last heartbeat, and when that was first seen.
        self._beats: dict[str, tuple[bytes, float]] = {}

    def _url(self, name: str, kind: str) -> str:
        return storage.join(self.folder, BOOKKEEPING, f"{name}.{kind}")

    def _rivals(self) -> dict[str, Claim]:
        rivals = {}
        for file in storage.list_files(storage.join(self.folder, BOOKKEEPING)):
            name, _, kind = file.url.rpartition("/")[2].partition(".")
            if kind != "lock" or name == self.name:
                continue
            with suppress(ValueError):  # It has just been withdrawn, or is damaged.
                claim = _own_claims.get(name) or Claim(**read_document(file.url, FORMAT) or {})
                if claim.conflicts_with(self.claim):
                    rivals[name] = claim
        return rivals

    def _judge(self, name: str, claim: Claim) -> Literal["holding", "dead", "undecided"]:
        health = _health(name, claim)
        if health == "dead":
            return "dead"
        beat, now = storage.read_if_there(self._url(name, "beat")), time.monotonic()
        if health == "alive":
            return "holding" if beat else "undecided"
        if name not in self._beats and beat and not claim.shares:
            say(f"{self.folder} is locked from {claim.host}. Waiting up to {SILENT_S:.0f} s for a sign of life.")
        last_beat, since = self._beats.setdefault(name, (beat, now))
        if beat != last_beat:
            self._beats[name] = (beat, now)
            return "holding" if beat else "undecided"
        return "dead" if now - since > SILENT_S else "undecided"

    def acquire(self, wait: bool) -> None:
        while True:
            write_document(self._url(self.name, "lock"), FORMAT, **self.claim.model_dump(mode="json"))
            if not (rivals := self._rivals()):
                self.beat()
                return
            for name, claim in rivals.items():
                verdict = self._judge(name, claim)
                if verdict == "dead":
                    self.remove(name)
                elif verdict == "holding" and not wait:
                    raise InputError(
                        f"{self.folder} is locked: `pulmo {claim.command}` is writing there (process {claim.pid} on "
                        f"{claim.host}). Wait for it to end, or use another --out."
                    )
            if min(rivals) < self.name:  # Of those that came together, all but one step back.
                self.remove(self.name)
            time.sleep(10 * _POLL_S if self._beats else _POLL_S)

    def beat(self) -> None:
        storage.write(self._url(self.name, "beat"), uuid.uuid4().bytes)

    def beat_until(self, released: threading.Event) -> None:
        while not released.wait(HEARTBEAT_S):
            with suppress(PulmoError):  # The work itself reports an outage.
                self.beat()

    def remove(self, name: str) -> None:
        storage.delete(self._url(name, "beat"))
        storage.delete(self._url(name, "lock"))


@contextmanager
def locked(folder: str, command: str, shares: list[Share] | None = None, wait: bool = False) -> Iterator[None]:
    """Hold the lock on a folder, or on some shares of it. If another process has it, refuse or `wait`."""
    claim = Claim(
        command=command,
        shares=shares or [],
        host=socket.gethostname(),
        machine=_machine(),
        pid=os.getpid(),
        started=psutil.Process().create_time(),
    )
    lock, released = _Lock(folder, claim), threading.Event()
    heart = threading.Thread(target=lock.beat_until, args=[released], daemon=True)
    existing = storage.nearest_existing(folder)
    _own_claims[lock.name] = claim
    try:
        lock.acquire(wait)
        heart.start()
        yield
    finally:
        released.set()
        if heart.is_alive():
            heart.join()
        with suppress(PulmoError):  # A lock that is left behind is known to be dead.
            lock.remove(lock.name)
            storage.remove_empty_folders(storage.join(folder, BOOKKEEPING), below=existing)
        del _own_claims[lock.name]
