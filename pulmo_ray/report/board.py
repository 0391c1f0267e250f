"""TensorBoard logs, in a folder or a bucket."""

import math
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from pulmo_ray.base.throttle import SaveThrottle

EVENTS = "events.out.tfevents.0.pulmo"
_COPY_EVERY_S = 10


class Board:
    """A sweep's files for TensorBoard.

    Each run is one event file with a fixed name, written anew, so that a rerun draws no curve twice.
    """

    def __init__(self, write: Callable[[bytes], object]) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._write = write
        self._scratch = tempfile.TemporaryDirectory()
        self._writer, self._pace = EventsWriter(f"{self._scratch.name}/events"), SaveThrottle(_COPY_EVERY_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._copy()
        self._writer.close()
        self._scratch.cleanup()

    def _add(self, summary: Any, step: int) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(summary=summary, step=step, wall_time=time.time()))

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        from tensorboardX.summary import scalar

        for name, value in values.items():
            if math.isfinite(value):  # A score may be undefined in a small fold.
                self._add(scalar(name, value), step)

    def hyperparameters(self, settings: dict[str, Any], results: dict[str, float]) -> None:
        from tensorboardX.summary import hparams

        for summary in hparams(settings, results):
            self._add(summary, 0)
        self.scalars(results, 0)

    def share(self) -> None:
        """Let TensorBoard see what there is so far, now and then."""
        self._pace.when_due(self._copy)

    def _copy(self) -> None:
        self._writer.flush()
        self._write(next(Path(self._scratch.name).iterdir()).read_bytes())
