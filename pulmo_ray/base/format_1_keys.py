"""Keys as version 1 of the formats spells them. Stored slides, tiles and runs are still known by these.

The spelling is Python's `repr` of the records as they then were. A field that has been added since counts only if
it is not None.
"""

import hashlib
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel

# The fields that were spelt even if they were None.
_NULLABLE = {"weights", "transform", "pooling", "tiling", "tile_um", "tissue", "imported_from", "imported_width"}
_NULLABLE |= {"batch", "cap"}


class Spelt(str):
    """Text that goes into a key without quotes."""


def spell_record(name: str, fields: dict[str, Any]) -> Spelt:
    kept = {field: value for field, value in fields.items() if value is not None or field in _NULLABLE}
    return Spelt(f"{name}({', '.join(f'{field}={_spell(value)}' for field, value in kept.items())})")


def _spell(value: Any) -> str:
    if isinstance(value, BaseModel):
        return spell_record(type(value).__name__, dict(value))
    if is_dataclass(value):
        return spell_record(type(value).__name__, vars(value))
    if isinstance(value, list):
        return f"[{', '.join(map(_spell, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_spell, value))}{',' if len(value) == 1 else ''})"
    return value if isinstance(value, Spelt) else repr(value)


def format_1_key(*parts: Any) -> str:
    return hashlib.sha256(_spell(parts).encode()).hexdigest()
