"""A whole run: batches -> steps -> measures, checkpoints, and a stop if training has gone wrong."""

import math
import time
from collections.abc import Callable

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.states import pack_state, unpack_state
from pulmo_ray.base.throttle import SaveThrottle
from pulmo_ray.dino.corpus import Corpus, batches
from pulmo_ray.dino.order import Order
from pulmo_ray.dino.schedule import rates_at
from pulmo_ray.dino.trainer import Trainer

Row = dict[str, float]
_SAVE_EVERY_S = 20
_MOST_ROWS, _LONGEST_GAP, _COLLAPSED_ROWS = 1000, 100, 8


def trouble(history: list[Row]) -> str | None:
    """Why the run should stop."""
    first, recent = history[0], history[-_COLLAPSED_ROWS:]
    if not math.isfinite(history[-1]["loss"]):
        return "the loss is not finite"
    signs = {
        "the features have collapsed towards one point": lambda row: row["spread"] <= 0.05 * first["spread"] + 1e-6,
        "the features have collapsed to a few directions": lambda row: (
            row["effective_rank"] < first["effective_rank"] / 5
        ),
        "the teacher has collapsed, and gives all tiles one target": lambda row: row["information"] < 1e-5,
    }
    return next((why for why, shows in signs.items() if sum(map(shows, recent)) == _COLLAPSED_ROWS), None)


def _restore(trainer: Trainer, url: str) -> list[Row]:
    if not (data := storage.read_if_there(url)):
        return []
    try:
        if (state := unpack_state(data, url)) is None:
            raise ValueError("the file cannot be read, or does not match its checksum")
        trainer.restore(state.tensors)
        return state.facts["history"]
    except (ValueError, KeyError) as error:
        raise InputError(f"{url} is damaged. Copy it again, or delete it to start from the first step.") from error


def _save(trainer: Trainer, history: list[Row], url: str) -> None:
    """The step is the whole position in the data."""
    storage.write(url, pack_state(trainer.state(), step=history[-1]["step"], history=history))


def train(trainer: Trainer, corpus: Corpus, checkpoint: str, report: Callable[[list[Row]], None]) -> None:
    """Go on from the checkpoint, if there is one. The first worker saves, and `report`s rows of history."""
    options, is_first = trainer.options, trainer.rank == 0
    history = _restore(trainer, checkpoint)
    steps = range(int(history[-1]["step"]) if history else 0, options.steps)
    if is_first:
        report(history)
    every = min(options.steps // _MOST_ROWS + 1, _LONGEST_GAP)
    stream = batches(corpus, Order(len(corpus), options.batch, options.seed), trainer.positions, steps)
    since, waited, made, pace = time.perf_counter(), 0.0, 0, SaveThrottle(_SAVE_EVERY_S)
    for step in steps:
        asked = time.perf_counter()
        tiles = next(stream)
        waited, made = waited + time.perf_counter() - asked, made + 1
        pending, is_last = trainer.step(step, tiles), step + 1 == options.steps
        if step % every and not is_last:
            continue
        row = {"step": step + 1, **trainer.measure(pending)._asdict()}
        seconds = time.perf_counter() - since
        speed = {"tiles_per_s": made * options.batch / seconds, "data_wait": waited / seconds}
        history.append(row | {"learning_rate": rates_at(step, options).learning_rate} | speed)
        since, waited, made = time.perf_counter(), 0.0, 0
        if is_first:
            report(history[-1:])
        if why := trouble(history):
            raise InputError(
                f"Pretraining stopped at step {step + 1:,}: {why}. Check that the tiles differ from each other, or "
                "lower --learning-rate."
            )
        if is_first and is_last:
            _save(trainer, history, checkpoint)
        elif is_first:
            pace.when_due(lambda: _save(trainer, history, checkpoint))
