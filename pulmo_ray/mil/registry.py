"""The aggregators by name, with their settings. Listing and checking them needs no torch."""

import importlib
import inspect
import pickle
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, ValidationError

from pulmo_ray.base import plug_ins
from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.records import Record


class ClamSettings(Record):
    tiles: int = Field(8, ge=1)
    subtyping: bool = False


class MambaMilSettings(Record):
    rate: int = Field(5, ge=1, le=1000)


class HilaSettings(Record):
    form: Literal["paper", "code"] = "paper"
    high: float = Field(0.3, ge=0, le=1)
    low: float = Field(0.5, ge=0, le=1)
    separation: float = Field(0.1, ge=0)
    momentum: float = Field(0.9999, ge=0, le=1)
    class_weights: bool = True


@dataclass(frozen=True)
class AggregatorSpec:
    """What is known of an aggregator without importing it.

    `source` is a module in `aggregators` and its class. One with released `weights` fits only their `encoder`.

    `revision` rises when earlier fits should not be kept. Finished folds are then fitted again.
    `heft` is roughly a network's time and memory for each tile, as a multiple of abmil's.
    Weights that are on the hub have a `repo`. One that `runs_hub_code` takes its code from there too.
    One that `is_solver` is fitted in one go, on a CPU. One that `needs_foci` takes only tasks with a clear class.
    """

    source: str
    description: str
    settings: type[Record] = Record
    weights: str | None = None
    encoder: tuple[str, int] | None = None
    revision: int = 1
    is_solver: bool = False
    needs_foci: bool = False
    repo: str | None = None
    runs_hub_code: bool = False
    heft: float = 1

    def takes(self, encoder: str, width: int | None = None) -> bool:
        return self.encoder is None or (
            self.encoder[0] in encoder.lower().replace("conch_v15", "conch-1.5") and width in (None, self.encoder[1])
        )


AGGREGATORS = {
    "mean": AggregatorSpec("mean.Mean", "Ridge regression on the mean of the tiles", is_solver=True, revision=2),
    "focus": AggregatorSpec("focus.Focus", "Finds foci of tumour, and measures them", is_solver=True, needs_foci=True),
    "auto": AggregatorSpec("auto.Auto", "The default: several quick, unlike models, averaged", is_solver=True),
    "abmil": AggregatorSpec("abmil.Abmil", "Attention pooling, as in PulmoFoundation"),
    "clam-sb": AggregatorSpec("clam.ClamSingle", "Gated attention with an instance loss", ClamSettings, heft=2),
    "clam-mb": AggregatorSpec("clam.ClamMulti", "The same, with attention for each class", ClamSettings, heft=2),
    "dsmil": AggregatorSpec("dsmil.Dsmil", "Attention to each class's critical tile"),
    "transmil": AggregatorSpec("transmil.TransMil", "A transformer with Nyström attention", heft=15),
    "mambamil": AggregatorSpec("mambamil.MambaMil", "Mamba with sequence reordering", MambaMilSettings, heft=10),
    "hila": AggregatorSpec(
        "hila.Hila", "Bidirectional Mamba with high- and low-attention flows", HilaSettings, heft=20
    ),
    "chief": AggregatorSpec(
        "chief.Chief", "CHIEF, fine-tuned", Record, "CHIEF_pretraining.pth", ("ctranspath", 768), heft=2
    ),
    "gigapath": AggregatorSpec(
        "gigapath.GigaPath",
        "GigaPath's slide encoder, fine-tuned",
        Record,
        "slide_encoder.pth",
        ("gigapath", 1536),
        repo="prov-gigapath/prov-gigapath",
        heft=100,
    ),
    **{
        name.lower(): AggregatorSpec(
            f"frozen.{name.capitalize()}",
            f"Ridge regression on {name}'s embedding of the slide",
            encoder=encoder,
            is_solver=True,
            repo=repo,
            runs_hub_code=True,
            heft=100,
        )
        for name, encoder, repo in [
            ("TITAN", ("conch-1.5", 768), "MahmoodLab/TITAN"),
            ("PRISM", ("virchow", 2560), "paige-ai/Prism"),
        ]
    },
}
_PLUG_IN = AggregatorSpec("", "It is a plug-in, whose code is not in this folder", heft=5)


def aggregator_spec(name: str) -> AggregatorSpec:
    return _PLUG_IN if plug_ins.is_plug_in(name) else AGGREGATORS[name]


def code_of(name: str) -> bytes | None:
    """Pack a plug-in for the workers, or check that code from the hub is trusted. Nothing is imported."""
    if plug_ins.is_plug_in(name):
        if not plug_ins.is_given(name):
            raise InputError(f"This model needs the plug-in {name}. To run that code, give --aggregator {name}.")
        return plug_ins.packed(made := plug_ins.load(name), [plug_ins.defined_by(made)])
    if (spec := AGGREGATORS[name]).runs_hub_code and spec.repo:
        plug_ins.require_trust(name, spec.repo)
        return b"trusted"
    return None


def code_version(name: str) -> str | None:
    """Hash a plug-in's code, so that its folds are fitted again when that changes."""
    return plug_ins.code_digest([plug_ins.defined_by(plug_ins.load(name))]) if plug_ins.is_plug_in(name) else None


def find_aggregator(name: str) -> str:
    """Check a name that the user has given, and import it if it is a plug-in's."""
    if plug_ins.is_plug_in(name):
        if hasattr(made := plug_ins.load(name), "forward") and not inspect.isclass(made):
            raise InputError(
                f"{name} must be a class or function of width and outputs, since each fold builds its own."
            )
        return name
    key = name.lower().replace("_", "-")
    if key not in AGGREGATORS:
        raise InputError(f"Unknown aggregator '{name}'. {suggest(name, AGGREGATORS)}")
    return key


def parse_settings(name: str, texts: list[str]) -> dict[str, Any]:
    """Every setting of the aggregator, from NAME=VALUE texts and the defaults."""
    kind = aggregator_spec(name).settings
    given: dict[str, str] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if (earlier := given.setdefault(key.replace("-", "_"), value)) != value:
            raise InputError(f"--setting gives {key} twice: {earlier} and {value}. Give one.")
    for key in given.keys() - kind.model_fields.keys():
        hint = suggest(key, kind.model_fields) if kind.model_fields else "It has none."
        raise InputError(f"{name} has no setting '{key}'. {hint}")
    try:
        return kind(**given).model_dump()
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"--setting {problem['loc'][0]}={problem['input']}: {problem['msg']}.") from None


def build_aggregator(
    name: str, width: int, outputs: int, settings: dict[str, Any] | None = None, code: bytes | None = None
) -> Any:
    """Build an aggregator. `code` is from `code_of`, in the process of the command."""
    code = code or code_of(name)
    if plug_ins.is_plug_in(name) and code:
        from pulmo_ray.mil.aggregators.plug_in import build_plug_in

        return build_plug_in(name, pickle.loads(code), width, outputs)
    module, _, kind = AGGREGATORS[name].source.partition(".")
    build = getattr(importlib.import_module(f"pulmo_ray.mil.aggregators.{module}"), kind)
    return build(width, outputs, **AGGREGATORS[name].settings(**settings or {}).model_dump())
