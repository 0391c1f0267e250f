"""A capped cache on one node's disk, shared by all of its processes."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pulmo_ray.base.errors import InputError


def cache_home() -> Path:
    """This node's folder for caches. Copies of slides go there, so only its owner may enter."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pulmo_ray"
    home = Path(os.environ.get("PULMO_CACHE") or default).absolute()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return home


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class NodeCache:
    """Entries are folders named `<hash>-<bytes>`; the least recently used go first.

    A user of an entry holds a shared lock on its folder, which keeps it from eviction. The kernel drops the locks
    of a killed process, so a crash leaves nothing to repair.
    """

    name: str
    gigabytes: float

    @contextmanager
    def hold(self, key: str, size: int, fill: Callable[[Path], object]) -> Iterator[Path]:
        """The folder for `key`, filled once per node. Waits while the cache is full of entries in use."""
        if size > self.gigabytes * 1e9:
            raise InputError(f"{size / 1e9:.3g} GB does not fit the cache of {self.gigabytes:g} GB. Raise --cache-gb.")
        root = cache_home() / self.name
        root.mkdir(mode=0o700, exist_ok=True)
        entry = root / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}-{size}"
        with ExitStack() as pin:
            while True:
                with _locked(root, fcntl.LOCK_EX):
                    if entry.exists() or self._make_room(root, size):
                        entry.mkdir(exist_ok=True)
                        os.utime(entry)
                        pin.enter_context(_locked(entry, fcntl.LOCK_SH))
                        break
                time.sleep(0.1)
            with _locked(entry / "filling", fcntl.LOCK_EX):
                if not (entry / "ready").exists():
                    (entry / "data").mkdir(exist_ok=True)
                    fill(entry / "data")
                    (entry / "ready").touch()
            yield entry / "data"

    def _make_room(self, root: Path, size: int) -> bool:
        sizes = {name: int(name.partition("-")[2]) for name in os.listdir(root) if name[0] != "."}
        excess = sum(sizes.values()) + size - self.gigabytes * 1e9
        if excess > 0:
            for name in sorted(sizes, key=lambda name: os.path.getmtime(root / name)):
                try:
                    with _locked(root / name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        (root / name / "ready").unlink(missing_ok=True)
                        shutil.rmtree(root / name)
                except BlockingIOError:
                    continue
                if (excess := excess - sizes[name]) <= 0:
                    break
        return excess <= 0
