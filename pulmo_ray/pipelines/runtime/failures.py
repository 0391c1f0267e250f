"""How often work on Ray is tried, and what users are told when it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pulmo_ray.base.errors import TRIES, PulmoError, WorkerError
from pulmo_ray.base.log import log


def crashed(what: str, error: BaseException | str) -> WorkerError:
    """Log the whole cause, and return the error that gives its last line."""
    log.debug(f"{what} failed:\n{error}")
    cause = str(error).strip().splitlines()[-1]
    return WorkerError(f"{what} failed {TRIES} times ({cause}). Finished work is kept.")


@contextmanager
def unwrapped() -> Iterator[None]:
    """Raise a worker's own error.

    Ray raises a worker's error as a subclass of it whose message is a whole traceback.
    """
    try:
        yield
    except PulmoError as error:
        raise getattr(error, "cause", error) from None


def abandon(tasks: list[Any]) -> None:
    """Stop those that still run. Cancelling a task that has just ended can abort the driver, in Ray's C++ core."""
    import ray

    for task in ray.wait(tasks, num_returns=len(tasks), timeout=0, fetch_local=False)[1] if tasks else ():
        ray.cancel(task, force=True)
