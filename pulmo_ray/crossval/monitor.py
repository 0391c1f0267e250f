"""What can be watched while a sweep runs: a table of the leaders, and each trial's curves in TensorBoard."""

import shutil
import sys
import time
from collections.abc import Callable
from functools import partial

import pandas as pd

from pulmo_ray.base.errors import pluralize
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import say
from pulmo_ray.crossval.grid import Configuration
from pulmo_ray.crossval.trials import Trial, TrialResult
from pulmo_ray.mil.checkpoint import Epoch
from pulmo_ray.report.board import EVENTS, Board

_LOG_EVERY_S = 30


class Monitor:
    """Redrawn in place on a terminal. In a log, such as a job's, it is added every half minute."""

    def __init__(self, trials: int, folds: int, means: Callable[[], pd.DataFrame]) -> None:
        self.ended = self.failed = self._drawn = 0
        self._trials, self._folds, self._means, self._is_live = trials, folds, means, sys.stderr.isatty()
        self._due = time.monotonic() + _LOG_EVERY_S * (not self._is_live)

    def show(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (1 if self._is_live else _LOG_EVERY_S)
        columns, rows = shutil.get_terminal_size()
        table = self._means().head(max(rows - 4, 3) if self._is_live else 3)
        lines = [
            f"sweep: {pluralize(self.ended, 'trial')} ended, {self._trials - self.ended:,} left, {self.failed:,} failed"
        ]
        lines += ["  validation  folds  configuration"] if len(table) else []
        lines += [f"  {r.validation:10.3f}  {r.folds:2}/{self._folds:<2}  {r.Index}" for r in table.itertuples()]
        if self._is_live:
            lines = [line[: columns - 1] for line in lines]
        say((f"\x1b[{self._drawn}F\x1b[J" if self._drawn else "") + "\n".join(lines))
        self._drawn = len(lines) * self._is_live

    def close(self) -> None:
        """Leave the final standings on a terminal."""
        if self._is_live:
            self._due = 0
            self.show()


def board_path(configuration: Configuration, fold: int) -> str:
    return f"tensorboard/{configuration.slug}/fold_{fold}/{EVENTS}"


def log_trial(output: Output, configuration: Configuration, trial: Trial, result: TrialResult) -> None:
    with Board(partial(output.write, board_path(configuration, trial.fold))) as board:
        for step, row in enumerate(result.history):
            board.scalars(dict(zip(Epoch._fields[2:], row[2:], strict=True)), step)
        settings = trial.job.setup.options.model_dump(exclude_none=True) | configuration.facts | {"fold": trial.fold}
        board.hyperparameters(settings, {"validation": result.validation, "loss": result.loss})
