"""The configurations to cross-validate: a grid for `sweep`, and one for `train`."""

import importlib.util
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pulmo_ray.base.errors import InputError, format_list, suggest
from pulmo_ray.config.train import FitOptions, SweepConfig, TaskOptions, TrainConfig
from pulmo_ray.crossval.plan import CrossValidationData, Features
from pulmo_ray.encoders.catalogue import EncoderSpec
from pulmo_ray.encoders.resolve import store_name
from pulmo_ray.encoders.weights import fetch, find_local
from pulmo_ray.mil.card import Architecture
from pulmo_ray.mil.registry import aggregator_spec, find_aggregator, parse_settings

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
    """A point on one encoder's features, to be fitted on every fold. It may start from `released` weights."""

    data: CrossValidationData
    encoder: str
    point: Point
    released: Path | None

    @property
    def aggregator(self) -> str:
        return self.point.aggregator

    @property
    def features(self) -> Features:
        return self.data.features[self.encoder]

    @property
    def architecture(self) -> Architecture:
        return Architecture.of(self.data.task, self.aggregator, self.point.settings, self.features.width)

    @property
    def name(self) -> str:
        varied = ", ".join(f"{name}={value}" for name, value in self.point.varied.items())
        return f"{self.encoder} + {self.aggregator}" + (f" ({varied})" if varied else "")

    @property
    def slug(self) -> str:
        """Its name, as that of a file."""
        return re.sub(r"[^\w.=-]+", "_", self.name).strip("_")

    @property
    def predictions(self) -> str:
        """The path of its predictions within the sweep's folder."""
        return f"configurations/{self.slug}.csv"

    @property
    def facts(self) -> dict[str, Any]:
        """Its settings as columns of a table, in which plain `low` and `high` are an interval's."""
        owner = self.aggregator
        varied = {f"{owner}.{name}" if name in ("low", "high") else name: v for name, v in self.point.varied.items()}
        return {"encoder": self.encoder, "aggregator": owner} | varied


def _values(texts: list[str], aggregators: list[str], flag: str, general: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """Sort NAME=VALUE texts by the aggregators that they apply to. hila.high applies to that one alone."""
    found: dict[str, dict[str, str]] = {aggregator: {} for aggregator in aggregators}
    known = {a: {*general, *aggregator_spec(a).settings.model_fields} for a in aggregators}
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
    if config.track and config.workers > 1:
        raise InputError("--track follows Ray Tune's trials, and with --workers they run on Ray Train. Leave one out.")
    for name in config.track:
        if not importlib.util.find_spec(name):
            raise InputError(f"--track {name}: it is not installed. Run `pip install 'pulmo-ray[{name}]'`.")


def points_of(config: SweepConfig) -> list[Point]:
    """List a sweep's points. Every setting is checked here, before any features are needed."""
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
            options = fit_options(
                config, **{"batch": config.batch or config.workers} | {n: chosen[n] for n in chosen if n in _FIT}
            )
            point = Point(aggregator, settings, options, {name: (settings | dict(options))[name] for name in chosen})
            if point not in points:
                points.append(point)
    return points


def fit_options(config: TaskOptions, **changes: Any) -> FitOptions:
    return FitOptions.parse(config.model_dump(include=set(FitOptions.model_fields)) | changes)


def single_point(config: TrainConfig) -> Point:
    aggregator = find_aggregator(config.aggregator)
    settings = parse_settings(aggregator, config.setting)
    if config.weights and not aggregator_spec(aggregator).weights:
        raise InputError(f"--weights: {aggregator} has no released weights, and is trained from the start.")
    return Point(aggregator, settings, fit_options(config, batch=config.batch or config.workers), {})


def configurations(data: CrossValidationData, points: list[Point], config: TaskOptions) -> list[Configuration]:
    """Pair each point with each encoder. A released slide encoder takes only the features that it was pretrained on."""
    found = []
    for point in points:
        if aggregator_spec(point.aggregator).needs_foci and not data.task.clear_groups(data.truth):
            raise InputError(
                f"{point.aggregator} needs classes, of which one has no tumour. Choose another aggregator."
            )
        problems = {encoder: _misfit(point.aggregator, features) for encoder, features in data.features.items()}
        if all(problems.values()):
            raise InputError(next(iter(problems.values())))
        released = released_weights(point.aggregator, config.weights)
        found += [Configuration(data, encoder, point, released) for encoder in problems if not problems[encoder]]
    return found


def _misfit(aggregator: str, features: Features) -> str | None:
    """Say why the aggregator cannot take these features, if it cannot."""
    spec, ours = aggregator_spec(aggregator), features.recipe.encoder
    if spec.encoder and not spec.takes(ours, features.width):
        encoder, width = spec.encoder
        return (
            f"{aggregator} was pretrained on {encoder} features of {width} values, and these are {ours}'s, "
            f"of {features.width}. Extract with --encoder {store_name(encoder)}."
        )
    if aggregator == "gigapath" and (bare := [i.slide_id for infos in features.infos for i in infos if not i.tile_px]):
        return f"gigapath needs the tiles' positions, which were not imported for {format_list(bare, 3)}."
    return None


def released_weights(aggregator: str, given: str | None) -> Path | None:
    if (name := aggregator_spec(aggregator).weights) is None:
        return None
    spec = EncoderSpec(name=aggregator, architecture="", repo=aggregator_spec(aggregator).repo, files=(name,))
    where = Path(given).expanduser().absolute() if given else None
    if where and (found := find_local(spec, where, alone=True)):
        return found
    if spec.repo and not (where and not where.exists()):
        return fetch(spec)
    raise InputError(
        f"{aggregator} needs its released weights. Get {name} from its authors, and pass it with --weights."
    )
