"""From whole-slide images and a clinical spreadsheet to a validated model, on Ray.

Each command is a function here, with its flags as keyword arguments:
`pulmo_ray.extract("slides", encoder="resnet50", out="store")`.
"""

import importlib
from typing import Any

from pulmo_ray.base.errors import InputError, OutageError, PulmoError

__all__ = ["InputError", "OutageError", "PulmoError"]


def _functions() -> dict[str, Any]:
    return importlib.import_module("pulmo_ray.pipelines.functions").FUNCTIONS


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and name in _functions():
        return _functions()[name]
    raise AttributeError(f"module 'pulmo_ray' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, *_functions()]
