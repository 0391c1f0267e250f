"""How often work is saved."""

import time
from collections.abc import Callable

_RATIO = 50


class SaveThrottle:
    """Spaces saves at least `seconds` apart, and so that they take at most a fiftieth of the time."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, time.monotonic() + seconds

    def when_due(self, save: Callable[[], object]) -> None:
        if (started := time.monotonic()) > self._due:
            save()
            self._due = time.monotonic() + max(self._seconds, _RATIO * (time.monotonic() - started))
