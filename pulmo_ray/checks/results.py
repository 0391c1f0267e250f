"""What a check finds, and how it is timed."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pulmo_ray.base.log import log


class Finding(NamedTuple):
    """The result of one check. `facts` are the error and the rate. `remedy` is empty if the result is right."""

    name: str
    facts: str
    remedy: str = ""


Check = Callable[[], Iterator[tuple[str, bool, str]]]


def findings_of(name: str, check: Check, remedy: str) -> Iterator[Finding]:
    """Run a check. Whatever it raises is a finding too, so that the others still run."""
    try:
        for part, is_right, facts in check():
            yield Finding(part, facts, "" if is_right else remedy)
    except Exception as error:
        log.debug(f"The check of {name} failed:", exc_info=True)
        yield Finding(name, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}", remedy)


def best_seconds(call: Callable[[], Any], repeats: int, wait: Callable[[], None] = lambda: None) -> float:
    """Time the best of a few calls, after a first that may compile. `wait` returns when a device has caught up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - started)
    return min(times[1:])
