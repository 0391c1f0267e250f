"""A capped cache on one node's disk, shared by all of its processes."""

import errno
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pulmo_ray.base.errors import CacheError, InputError

_REMEDY = "Set PULMO_CACHE to another folder."
# Making room lists every entry, so it frees this share of the cap at once.
_HEADROOM = 0.1


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise CacheError(
                f"The disk of the cache {folder} is full. Make room, or lower --cache-gb. {_REMEDY}"
            ) from error
        raise CacheError(f"The cache {folder} cannot be used: {error.strerror or error}. {_REMEDY}") from error


def cache_home() -> Path:
    """Return this node's folder for caches. Copies of slides go there, so only its owner may enter."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pulmo_ray"
    home = Path(os.environ.get("PULMO_CACHE") or default).absolute()
    with _explained(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(home, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
    return home


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _bytes_in(folder: Path) -> int:
    return sum(os.path.getsize(os.path.join(parent, name)) for parent, _, names in os.walk(folder) for name in names)


def _read_number(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (FileNotFoundError, ValueError):
        return None


@dataclass(frozen=True)
class NodeCache:
    """A cache whose entries are folders named `<hash>-<bytes>`. The least recently used go first.

    A user of an entry holds a shared lock on its folder, which keeps it from eviction. The kernel drops the locks
    of a killed process, so a crash leaves nothing to repair.
    """

    name: str
    gigabytes: float

    @property
    def lasting_bytes(self) -> float:
        """How much can stay in it while room is made for other entries."""
        return (1 - _HEADROOM) * self.gigabytes * 1e9

    @classmethod
    def sized_to_disk(cls, name: str, least_gb: float) -> "NodeCache":
        """Make a cache that may take half of the room that its disk would have without it, or else `least_gb`."""
        home = cache_home()
        room = shutil.disk_usage(home).free + (_read_number(home / name / ".used") or 0)
        return cls(name, max(room / 2e9, least_gb))

    @contextmanager
    def hold(self, key: str, size: int, fill: Callable[[Path], object]) -> Iterator[Path]:
        """Yield the folder for `key`, filled once per node. Wait while the cache is full of entries in use."""
        if size > self.gigabytes * 1e9:
            raise InputError(f"{size / 1e9:.3g} GB does not fit the cache of {self.gigabytes:g} GB. Raise --cache-gb.")
        root = cache_home() / self.name
        entry = root / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}-{size}"
        with ExitStack() as pin:
            with _explained(root):
                root.mkdir(mode=0o700, exist_ok=True)
                while not self._enter(entry, size, pin):
                    time.sleep(0.1)
                with _locked(entry / "filling", fcntl.LOCK_EX):
                    # A file that has since been cut short, or deleted, is made again.
                    if _read_number(entry / "ready") != _bytes_in(entry / "data"):
                        shutil.rmtree(entry / "data", ignore_errors=True)
                        (entry / "data").mkdir()
                        fill(entry / "data")
                        (entry / "ready").write_text(str(_bytes_in(entry / "data")))
            yield entry / "data"

    def _enter(self, entry: Path, size: int, pin: ExitStack) -> bool:
        """Pin an entry, making it if there is room."""
        root, cap = entry.parent, self.gigabytes * 1e9
        with _locked(root, fcntl.LOCK_EX):
            if not entry.exists():
                used = _read_number(root / ".used")
                if used is None or used + size > cap:
                    used = _evict(root, when_over=cap - size, down_to=self.lasting_bytes - size)
                fits = used + size <= cap
                (root / ".used").write_text(str(used + size if fits else used))
                if not fits:
                    return False
                entry.mkdir()
            os.utime(entry)
            pin.enter_context(_locked(entry, fcntl.LOCK_SH))
        return True


def _evict(root: Path, when_over: float, down_to: float) -> int:
    """Delete the least recently used of the entries that are not in use, and return the bytes that are left."""
    sizes = {name: int(name.partition("-")[2]) for name in os.listdir(root) if name[0] != "."}
    used = sum(sizes.values())
    if used <= when_over:
        return used
    for name in sorted(sizes, key=lambda name: os.path.getmtime(root / name)):
        with suppress(BlockingIOError), _locked(root / name, fcntl.LOCK_EX | fcntl.LOCK_NB):
            (root / name / "ready").unlink(missing_ok=True)
            shutil.rmtree(root / name)
            used -= sizes[name]
        if used <= down_to:
            break
    return used
