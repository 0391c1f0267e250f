"""One set of file operations for local paths and buckets. A missing file is always a FileNotFoundError."""

import os
import stat as modes
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EDQUOT, ENOSPC
from functools import partial
from pathlib import Path
from typing import IO, Any

from pulmo_ray.base import buckets
from pulmo_ray.base.errors import InputError, OutageError

_RANGE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class File:
    """A file on a disk or in a bucket.

    `version` (an ETag, or a time of modification) changes whenever the content does.
    """

    url: str
    size: int
    version: str


def is_remote(url: str) -> bool:
    return "://" in url


def absolute(url: str) -> str:
    return url.rstrip("/") if is_remote(url) else os.path.abspath(os.path.expanduser(url))


def identity(url: str) -> str:
    """The same for two names of one file, through links or on a disk that ignores case."""
    return url if is_remote(url) else os.path.realpath(url).casefold()


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def beside(url: str, path: str) -> str:
    """A `path` that is written in the file at `url`, taken from that file's folder."""
    if is_remote(path) or path.startswith(("/", "~")):
        return absolute(path)
    scheme, marker, folder = parent(url).rpartition("://")
    return scheme + marker + os.path.normpath(join(folder, path.replace("\\", "/")))


def draft_in(folder: str) -> str:
    """A new name that listings pass over."""
    return join(folder, f".{uuid.uuid4().hex}.tmp")


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        if is_remote(url):
            with buckets.explained(url):
                yield
        else:
            yield
    except FileNotFoundError:
        raise
    except OSError as error:
        if error.errno in (ENOSPC, EDQUOT):
            raise OutageError(f"{url}: the disk is full. Finished work is kept; run again to resume.") from error
        raise InputError(f"{url}: {error.strerror or error}. Check the path and its permissions.") from error


def stat(url: str) -> File | None:
    """The file at `url`, or None for a folder or for nothing."""
    with suppress(FileNotFoundError), _explained(url), suppress(NotADirectoryError):
        if is_remote(url):
            return buckets.request(url, lambda client, key: _object(url, client.head(key)) if key else None)
        found = os.stat(url)
        return File(url, found.st_size, str(found.st_mtime_ns)) if modes.S_ISREG(found.st_mode) else None
    return None


def _object(url: str, meta: Any) -> File:
    return File(url, meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"'))


def list_files(folder: str) -> list[File]:
    """Every file below `folder` that is not hidden, sorted by path. A link that leads nowhere is an empty file."""
    files: list[File] = []
    with suppress(FileNotFoundError), _explained(folder):
        if is_remote(folder):
            key = buckets.locate(folder)[1]
            for meta in buckets.request(folder, lambda client, key: client.list(key or None).collect()):
                below = meta["path"][len(key) :].lstrip("/")
                if below and "/." not in f"/{below}":
                    files.append(_object(join(folder, below), meta))
        else:
            files += _walk(folder, frozenset())
    return sorted(files, key=lambda file: file.url)


def _walk(folder: str, ancestors: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real not in ancestors:
        for entry in list(os.scandir(folder)):
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            if entry.is_dir():
                yield from _walk(entry.path, ancestors | {real})
            else:
                yield stat(entry.path) or File(entry.path, 0, "")


def read_range(url: str, start: int, stop: int) -> bytes:
    with _explained(url):
        if is_remote(url):
            return bytes(buckets.request(url, lambda client, key: client.get_range(key, start=start, end=stop)))
        with open(url, "rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)


def read_if_there(url: str) -> bytes:
    """Empty for a missing file."""
    try:
        return read(url)
    except FileNotFoundError:
        return b""


def read(url: str, last: int | None = None) -> bytes:
    """A whole file, or its `last` bytes."""
    with _explained(url):
        if is_remote(url):
            if last is None:
                return bytes(buckets.request(url, lambda client, key: client.get(key).bytes()))
            size = buckets.request(url, lambda client, key: client.head(key))["size"]  # Azure has no suffix ranges.
            return read_range(url, max(size - last, 0), size) if size else b""
        with open(url, "rb") as file:
            if last is not None:
                file.seek(max(os.fstat(file.fileno()).st_size - last, 0))
            return file.read()


def write(url: str, data: bytes | memoryview, mode: int | None = None) -> None:
    """Publish a file atomically: readers see the old content or all of the new. `mode` is its permissions on a disk."""
    with _explained(url):
        if is_remote(url):
            try:
                buckets.request(url, lambda client, key: client.put(key, data))
            except FileNotFoundError as error:
                raise InputError(f"{url}: no such bucket. Create it first.") from error
            return
        path = Path(url)
        draft = Path(draft_in(str(path.parent)))
        try:
            with _create(draft) as file:
                if mode is not None:
                    os.fchmod(file.fileno(), mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def flush_folder(folder: str) -> None:
    """Make the names of a folder's new files outlast a loss of power."""
    if not is_remote(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # Some network disks cannot.
            os.fsync(descriptor)
        os.close(descriptor)


def _create(path: Path) -> IO[bytes]:
    """Open a new file, and make its folder. Another process may remove that folder while it is still empty."""
    for _ in range(3):
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return open(path, "wb")
    return open(path, "wb")


def nearest_existing(folder: str) -> str:
    """Return `folder` if it exists, or else its nearest parent that does."""
    while not is_remote(folder) and not os.path.exists(folder):
        folder = parent(folder)
    return folder


def remove_empty_folders(folder: str, below: str) -> None:
    """Remove `folder` and its parents while they are empty, stopping at `below`. Buckets have no folders."""
    with suppress(OSError):
        while not is_remote(folder) and folder != below:
            os.rmdir(folder)
            folder = parent(folder)


def delete(url: str) -> None:
    with suppress(FileNotFoundError), _explained(url):
        if is_remote(url):
            buckets.request(url, lambda client, key: client.delete(key))
        else:
            os.unlink(url)


def download(file: File, path: Path) -> None:
    """Copy an object to disk in parallel ranges, all of the version that was listed."""
    with buckets.explained(file.url), open(path, "wb") as target, ThreadPoolExecutor(4) as pool:

        def fetch(start: int, client: Any, key: str) -> memoryview:
            part = client.get(key, options={"range": (start, min(start + _RANGE_BYTES, file.size))})
            if _object(file.url, part.meta).version != file.version:
                raise InputError(f"{file.url} changed while it was being read. Run again.")
            return memoryview(part.bytes())

        def copy(start: int) -> None:
            data = buckets.request(file.url, partial(fetch, start))
            while data:
                written = os.pwrite(target.fileno(), data, start)
                data, start = data[written:], start + written

        list(pool.map(copy, range(0, file.size, _RANGE_BYTES)))
