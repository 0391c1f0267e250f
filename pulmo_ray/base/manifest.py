"""An output folder, and the manifest of the files that one command wrote there.

A command replaces or deletes a file only if its manifest lists that file, and the file is as it was written.
"""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, read_document, write_document
from pulmo_ray.base.errors import InputError, PulmoError, format_list, pluralize
from pulmo_ray.base.first_release import recognise_files
from pulmo_ray.base.locks import BOOKKEEPING, locked
from pulmo_ray.base.names import stays_inside
from pulmo_ray.base.records import Record
from pulmo_ray.base.storage import File
from pulmo_ray.base.tables import as_csv

FORMAT = Format(1, checksum_since=1)


class Written(Record):
    """A file in a manifest.

    Attributes:
        sha256: Of its content. None for a file that was about to be written when its command was killed.
        version: The storage's own stamp. While that is the same, the file need not be read.
    """

    sha256: str | None = None
    version: str | None = None


def _top_folder(path: str) -> str:
    return path.partition("/")[0] if "/" in path else ""


def _read_manifest(url: str) -> dict[str, Written] | None:
    if (document := read_document(url, FORMAT)) is None:
        return None
    return {path: Written(**file) for path, file in document["files"].items() if stays_inside(path)}


class Output:
    """One command's part of a folder. Paths are relative to the folder.

    Results go through `write`, and are listed in the manifest. `state` names the files and subfolders that the
    command and its workers write directly, such as checkpoints: those are checked by whatever reads them.
    `name` tells apart the manifests of one command, where it can have several results in one folder.
    """

    def __init__(self, url: str, command: str, state: Iterable[str] = (), name: str = "") -> None:
        self.url, self._command, self._state = url, command, list(state)
        self._manifest_url = storage.join(url, BOOKKEEPING, f"{name or command}.json")
        self._saved = _read_manifest(self._manifest_url)
        earlier = self._saved if self._saved is not None else self._recognise()
        self.has_earlier_run = earlier is not None
        self._earlier = earlier or {}
        self.recognised = set(self._earlier if self._saved is None else ())
        self._current: dict[str, Written] = {}
        self._reserved: set[str] = set()
        self._announced: set[str] = set()
        if not self.has_earlier_run:
            self._refuse([path for path in self._state if self._exists(path)])

    def path(self, *names: str) -> str:
        return storage.join(self.url, *names)

    def reserve(self, paths: Iterable[str]) -> None:
        """Make sure, before the work, that these results can be written without the loss of anyone's file."""
        paths = set(paths) - self._reserved
        for path in paths:
            if not stays_inside(path):
                raise InputError(f"'{path}' would lie outside {self.url}.")
        existing = self._existing(paths)
        self._refuse(sorted(existing.keys() - self._unchanged(existing)))
        self._reserved |= paths

    def write(self, path: str, data: bytes, mode: int | None = None) -> str:
        """Write a result, and return where it is."""
        self.reserve([path])
        if path not in self._announced:  # If the command is killed from here on, the next run must know its files.
            self._announced |= {other for other in self._reserved if _top_folder(other) == _top_folder(path)}
            self._save(self._earlier | self._current | dict.fromkeys(self._announced, Written()))
        storage.write(self.path(path), data, mode)
        self._current[path] = Written(sha256=hashlib.sha256(data).hexdigest())
        return self.path(path)

    def write_csv(self, path: str, table: pd.DataFrame) -> str:
        return self.write(path, as_csv(table))

    def has(self, path: str) -> bool:
        """Whether this run or an earlier one wrote the result."""
        return path in self._current or path in self._earlier

    def keep(self, paths: Iterable[str]) -> None:
        """Count files of an earlier run as part of this result."""
        for path in paths:
            if path in self._earlier:
                self._current.setdefault(path, self._earlier[path])

    def disown(self, paths: Iterable[str]) -> None:
        """Leave these files to the user from now on."""
        for path in paths:
            self._earlier.pop(path, None)

    def delete(self, paths: Iterable[str]) -> None:
        """Delete results. A file that this command did not write, or that has been edited since, stays."""
        paths = {path for path in paths if self.has(path)}
        for path in self._unchanged(self._existing(paths)):
            storage.delete(self.path(path))
            storage.remove_empty_folders(storage.parent(self.path(path)), below=self.url)
        for path in paths:
            self._earlier.pop(path, None)
            self._current.pop(path, None)

    def delete_stale(self) -> None:
        """Delete the earlier results that this run has neither written nor kept."""
        self.delete(self._earlier.keys() - self._current.keys())

    @contextmanager
    def writing(self) -> Iterator["Output"]:
        """Keep the manifest true, however the block ends. Only a block that succeeds deletes stale results."""
        if self._state:
            self._save(self._earlier)
        try:
            yield self
        except BaseException:
            with suppress(PulmoError):  # The first failure is the one to report.
                self._close()
            raise
        self.delete_stale()
        self._close()

    def _close(self) -> None:
        files = self._earlier | self._current
        fresh = [path for path, file in self._current.items() if file.sha256 and not file.version]
        for path, found in self._existing(fresh).items():
            files[path] = Written(sha256=files[path].sha256, version=f"{found.size} {found.version}")
        if files or any(map(self._exists, self._state)):
            self._save(files)
        elif self._saved is not None:
            storage.delete(self._manifest_url)

    def _save(self, files: dict[str, Written]) -> None:
        if files != self._saved:
            listed = {path: files[path].model_dump() for path in sorted(files)}
            write_document(self._manifest_url, FORMAT, command=self._command, files=listed)
            self._saved = dict(files)

    def _recognise(self) -> dict[str, Written] | None:
        """Find this command's files in a folder that has no manifest of them."""
        if (paths := recognise_files(self.url, self._command)) is None:
            return None
        for file in storage.list_files(self.path(BOOKKEEPING)):
            if file.url.endswith(".json"):
                others = (_read_manifest(file.url) or {}).keys()
                paths -= others
        return dict.fromkeys(paths, Written()) if paths or self._state else None

    def _exists(self, path: str) -> bool:
        return bool(storage.stat(self.path(path)) or storage.list_files(self.path(path)))

    def _existing(self, paths: Iterable[str]) -> dict[str, File]:
        """Find which of the paths exist. Many are found by listing their folders, and a few one by one."""
        paths = set(paths)
        nested = {path for path in paths if "/" in path} if len(paths) > 32 else set()
        found = {path: storage.stat(self.path(path)) for path in paths - nested}
        for folder in set(map(_top_folder, nested)):
            found |= {file.url.removeprefix(self.path("")): file for file in storage.list_files(self.path(folder))}
        return {path: file for path, file in found.items() if file and path in paths}

    def _unchanged(self, existing: dict[str, File]) -> set[str]:
        """Select the files that are as this command wrote them."""

        def is_unchanged(path: str) -> bool:
            written, file = self._current.get(path) or self._earlier.get(path), existing[path]
            if written is None:
                return False
            if written.sha256 is None or written.version == f"{file.size} {file.version}":
                return True
            return hashlib.sha256(storage.read(file.url)).hexdigest() == written.sha256

        with ThreadPoolExecutor(16) as pool:
            return {path for path, same in zip(existing, pool.map(is_unchanged, existing), strict=True) if same}

    def _refuse(self, paths: list[str]) -> None:
        if foreign := [path for path in paths if path not in self._earlier]:
            raise InputError(
                f"{self.url} already has {format_list(foreign)}, which this command did not write, and would "
                "overwrite. Use another --out."
            )
        if paths:
            raise InputError(
                f"In {self.url}, {pluralize(len(paths), 'result has', 'results have')} been edited, and would be "
                f"overwritten: {format_list(paths)}. Move or delete what was edited, or use another --out."
            )


@contextmanager
def output_folder(url: str, command: str, results: Iterable[str], state: Iterable[str] = ()) -> Iterator[Output]:
    """Lock a folder for one command, and reserve the names of its results."""
    with locked(url, command):
        output = Output(url, command, state)
        output.reserve(results)
        with output.writing():
            yield output
