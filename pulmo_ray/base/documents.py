"""Versioned JSON files."""

import hashlib
import json
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError


def read_document(url: str, known_format: int) -> dict[str, Any] | None:
    """None for a file that is missing or damaged. One of another format is refused."""
    try:
        document = json.loads(storage.read_if_there(url))
        require_format(document.pop("format"), known_format, url)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    return document


def write_document(url: str, format: int, *, indent: int | None = None, **facts: Any) -> None:
    storage.write(url, json.dumps({"format": format, **facts}, indent=indent).encode())


def key_for(*parts: object) -> str:
    """A name for whatever depends on `parts` alone."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def require_format(found: object, known: int, where: str) -> None:
    if found != known:
        raise InputError(f"{where} has format {found}, and this version reads format {known}. Upgrade pulmo_ray.")
