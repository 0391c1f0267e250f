"""The log of a run. It has the whole cause of every failure, of which a message gives only the gist.

A warning, such as of a slower way that had to be taken, is also shown once. With --verbose, everything is.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import InputError

log = logging.getLogger("pulmo_ray")
log.setLevel(logging.DEBUG)
log.propagate = False
_KEPT_LOGS = 200
_WORKER_WARNING = "pulmo warns: "


class DebugForwarder(logging.Handler):
    """Copies a library's records to our log."""

    def emit(self, record: logging.LogRecord) -> None:
        log.debug(f"{record.name}: {self.format(record)}")


class _Console(logging.Handler):
    def __init__(self, verbose: bool) -> None:
        super().__init__(logging.DEBUG if verbose else logging.WARNING)
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        # What was said is on the console already.
        if record.levelno != logging.INFO and text not in self._warned:
            print(text, file=sys.stderr, flush=True)
        if record.levelno >= logging.WARNING:
            self._warned.add(text)


class _ToDriver(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = _WORKER_WARNING if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def log_as_worker() -> None:
    """Write this process's records to stderr, which Ray passes on to the driver."""
    if not log.handlers:
        log.addHandler(_ToDriver())


def log_worker_line(line: str) -> None:
    """On the driver, log a line that a worker has written."""
    if line.startswith(_WORKER_WARNING):
        log.warning(line.removeprefix(_WORKER_WARNING))
    else:
        log.debug(f"worker: {line}")


def _open_file(verb: str) -> logging.FileHandler:
    """Open a new log in the cache, or among the temporary files if there is no cache."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{verb}-{os.getpid()}.log"
    try:
        (folder := cache_home() / "logs").mkdir(exist_ok=True)
        for old in sorted(folder.iterdir())[:-_KEPT_LOGS]:
            old.unlink(missing_ok=True)
        (path := folder / name).touch()
    except (OSError, InputError):
        descriptor, temporary = tempfile.mkstemp(f"-{name}", "pulmo-")
        os.close(descriptor)
        path = Path(temporary)
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler


@contextmanager
def run_log(verb: str, verbose: bool) -> Iterator[str]:
    """Log one run of a verb, and yield the path of its file. An error that ends the run gets that path as a note."""
    file = _open_file(verb)
    handlers = [file, _Console(verbose)]
    logging.raiseExceptions = False  # A full disk is reported by the work that it stops.
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield file.baseFilename
    except BaseException as error:
        log.debug("The run has stopped.", exc_info=True)
        error.add_note(f"Log: {file.baseFilename}")
        raise
    finally:
        for handler in handlers:
            log.removeHandler(handler)
        with suppress(OSError):
            file.close()
