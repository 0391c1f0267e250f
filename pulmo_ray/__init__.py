"""From whole-slide images and a clinical spreadsheet to a validated model, on Ray.

Each command is a function here, with its flags as keyword arguments:
`pulmo_ray.extract("slides", encoder="resnet50", out="store")`. `read_tiles`, `iter_tiles`, `embed`, `load_features`
and `load_model` do the same work on arrays.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pulmo_ray.base.errors import InputError, OutageError, PulmoError

if TYPE_CHECKING:
    from pulmo_ray.api import embed, iter_tiles, load_features, load_model, read_tiles

__all__ = [
    "InputError",
    "OutageError",
    "PulmoError",
    "embed",
    "iter_tiles",
    "load_features",
    "load_model",
    "read_tiles",
]


def _functions() -> dict[str, Any]:
    return importlib.import_module("pulmo_ray.pipelines.functions").FUNCTIONS


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("pulmo_ray.api"), name)
    if not name.startswith("_") and name in _functions():
        return _functions()[name]
    raise AttributeError(f"module 'pulmo_ray' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, *_functions()]
