"""PulmoFoundation's schedule at its own length, and in proportion for shorter runs."""

import math
from typing import NamedTuple

from pulmo_ray.config.pretrain import DinoOptions

_STEPS, _WARM_UP, _BATCH, _PEAK, _FLOOR = 687_500, 10_000, 384, 7.5e-4, 1e-6
_MOMENTUM, _LEAST_MOMENTUM = 0.9995, 0.9


class Rates(NamedTuple):
    learning_rate: float
    weight_decay: float
    momentum: float
    is_warming: bool


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def rates_at(step: int, options: DinoOptions) -> Rates:
    """Return the learning rate, weight decay and momentum of a step.

    `step` counts from 0. The teacher remembers a tenth of a short run: at 0.9995 it would never move.
    """
    peak = options.learning_rate or _PEAK * math.sqrt(options.batch / _BATCH)
    warm_up, floor = min(math.ceil(options.steps * _WARM_UP / _STEPS), _WARM_UP), min(_FLOOR, peak)
    if step < warm_up:
        rate = floor + (peak - floor) * step / warm_up
    else:
        rate = _cosine(peak, floor, (step - warm_up) / (options.steps - warm_up))
    momentum = min(max(1 - 10 / options.steps, _LEAST_MOMENTUM), _MOMENTUM)
    return Rates(rate, _cosine(0.04, 0.4, step / options.steps), momentum, step < warm_up)
