"""The configurations of a sweep."""

import importlib.util
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.config.train import FitOptions, SweepConfig
from pulmo_ray.mil.registry import AGGREGATORS, find_aggregator, parse_settings
from pulmo_ray.pipelines.train.plan import Plan, Task, fit_options, misfit, released_weights

MAX_POINTS = 1000
_FIT = ("learning_rate", "epochs", "patience", "batch", "select")


@dataclass(frozen=True)
class Point:
    """An aggregator with its settings. `varied` has the values that the space gave it."""

    aggregator: str
    settings: dict[str, Any]
    options: FitOptions
    varied: dict[str, Any]


@dataclass(frozen=True)
class Configuration:
    encoder: str
    varied: dict[str, Any]
    plan: Plan

    @property
    def name(self) -> str:
        varied = ", ".join(f"{name}={value}" for name, value in self.varied.items())
        return f"{self.encoder} + {self.plan.aggregator}{f' ({varied})' * bool(varied)}"

    @property
    def slug(self) -> str:
        """For a folder."""
        return re.sub(r"[^\w.=-]+", "_", self.name).strip("_")

    @property
    def predictions(self) -> str:
        """Within the sweep's folder."""
        return f"configurations/{self.slug}.csv"

    @property
    def facts(self) -> dict[str, Any]:
        """As columns, beside which `low` and `high` are an interval's."""
        owner = self.plan.aggregator
        varied = {f"{owner}.{name}" if name in ("low", "high") else name: v for name, v in self.varied.items()}
        return {"encoder": self.encoder, "aggregator": owner} | varied


def _values(texts: list[str], aggregators: list[str], flag: str, general: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """By aggregator, the names that apply to it. A setting may be given to one alone, as hila.high."""
    found: dict[str, dict[str, str]] = {aggregator: {} for aggregator in aggregators}
    known = {a: {*general, *AGGREGATORS[a].settings.model_fields} for a in aggregators}
    for text in texts:
        written, _, value = (part.strip() for part in text.partition("="))
        owner, _, name = written.rpartition(".")
        name = name.replace("-", "_")
        takers = [a for a in aggregators if name in known[a] and (not owner or a == find_aggregator(owner))]
        if not takers:
            hint = suggest(name, names) if (names := sorted(set().union(*known.values()))) else ""
            raise InputError(f"{flag} {text}: none of these aggregators has '{written}'. {hint}".strip())
        for aggregator in takers:
            earlier = found[aggregator].setdefault(name, value)
            if earlier != value and flag == "--setting":
                raise InputError(f"--setting gives {name} twice: {earlier} and {value}. To try both, use --space.")
            if earlier != value:
                found[aggregator][name] = f"{earlier},{value}"
    return found


def _require_trackers(config: SweepConfig) -> None:
    for name in config.track:
        if not importlib.util.find_spec(name):
            raise InputError(f"--track {name}: it is not installed. Run `pip install 'pulmo-ray[{name}]'`.")


def points_of(config: SweepConfig) -> list[Point]:
    """Every setting is checked here, before any features are needed."""
    _require_trackers(config)
    aggregators, points = list(dict.fromkeys(map(find_aggregator, config.aggregator))), []
    fixed, spaces = (
        _values(config.setting, aggregators, "--setting", ()),
        _values(config.space, aggregators, "--space", _FIT),
    )
    for aggregator in aggregators:
        axes = {
            name: list(dict.fromkeys(v.strip() for v in text.split(","))) for name, text in spaces[aggregator].items()
        }
        shape = list(map(len, axes.values()))
        if (count := min(size := math.prod(shape), config.samples or size)) > MAX_POINTS or size > 10**12:
            raise InputError(f"--space has {size:,} points; the limit is {MAX_POINTS:,}. Draw some with --samples.")
        for index in sorted(np.random.default_rng(config.seed).choice(size, count, replace=False)):
            chosen = {
                name: axes[name][at] for name, at in zip(axes, np.unravel_index(index, shape or [1]), strict=False)
            }
            own = fixed[aggregator] | {name: value for name, value in chosen.items() if name not in _FIT}
            settings = parse_settings(aggregator, [f"{name}={value}" for name, value in own.items()])
            options = fit_options(config, **{"batch": config.batch or 1} | {n: chosen[n] for n in chosen if n in _FIT})
            point = Point(aggregator, settings, options, {name: (settings | dict(options))[name] for name in chosen})
            points += [point] * (point not in points)
    return points


def configurations(task: Task, points: list[Point], config: SweepConfig) -> list[Configuration]:
    """A released slide encoder is paired only with the features that it was pretrained on."""
    found = []
    for point in points:
        problems = {encoder: misfit(point.aggregator, features) for encoder, features in task.features.items()}
        if all(problems.values()):
            raise InputError(next(iter(problems.values())))
        facts = point.aggregator, point.settings, point.options, released_weights(point.aggregator, config.weights)
        found += [
            Configuration(e, point.varied, Plan(task, task.features[e], *facts)) for e in problems if not problems[e]
        ]
    return found
