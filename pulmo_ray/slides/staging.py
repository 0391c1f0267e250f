"""Local copies of remote slides: cuCIM and OpenSlide read only from disk."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pulmo_ray.base import storage
from pulmo_ray.base.cache import NodeCache
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.names import base_name
from pulmo_ray.base.storage import File


@contextmanager
def staged(files: Sequence[File], cache_gb: float) -> Iterator[list[str]]:
    """Local paths of a slide's files, laid out as at the source and safe from eviction while in use."""
    if not storage.is_remote(files[0].url):
        yield [file.url for file in files]
        return
    names = [file.url.removeprefix(storage.parent(files[0].url) + "/") for file in files]

    def fetch(folder: Path) -> None:
        for file, name in zip(files, names, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                storage.download(file, folder / name)
            except FileNotFoundError:
                raise InputError(f"{file.url} is no longer there.") from None

    with NodeCache("slides", cache_gb).hold(repr(files), sum(file.size for file in files), fetch) as folder:
        yield [str(folder / name) for name in names]


@contextmanager
def staged_mask(file: File | None) -> Iterator[str | None]:
    """Give a mask a local path.

    Masks stay out of the cache: waiting for room there while holding a slide could deadlock.
    """
    if file is None or not storage.is_remote(file.url):
        yield file.url if file else None
        return
    with TemporaryDirectory() as folder:
        path = Path(folder, base_name(file.url))
        storage.download(file, path)
        yield str(path)


def fingerprint(paths: Sequence[str]) -> str:
    """SHA-256 of the files' contents, in order."""
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
