"""Versioned JSON files. An older version is migrated as it is read, and a newer one is refused."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from pydantic import BaseModel

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError

Document = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """One stored format.

    Attributes:
        version: The version that is written.
        migrations: For an older version, the function that turns it into the next. A version that has no entry
            is read as it is.
        checksum_since: The first version whose documents carry a checksum of their own content.
    """

    version: int
    migrations: Mapping[int, Callable[[Document], Document]] = field(default_factory=dict)
    checksum_since: int | None = None

    def encode(self, document: Document, indent: int | None = None) -> bytes:
        stamped = {"format": self.version, **document}
        if self.checksum_since:
            stamped["checksum"] = _checksum(json.loads(json.dumps(stamped)))
        return json.dumps(stamped, indent=indent).encode()

    def decode(self, data: bytes, where: str) -> Document:
        """Return the document in the current version, without its format and checksum.

        Raises:
            ValueError: It is damaged.
            InputError: It is of a newer version.
        """
        document = json.loads(data)
        version = document.get("format") if isinstance(document, dict) else None
        if not isinstance(version, int) or version < 1:
            raise ValueError("it does not state its format")
        if version > self.version:
            raise InputError(
                f"{where} has format {version}, and this version reads up to format {self.version}. Upgrade pulmo_ray."
            )
        stated = document.pop("checksum", None)
        if self.checksum_since and version >= self.checksum_since and stated != _checksum(document):
            raise ValueError("it has changed since it was written")
        del document["format"]
        for older in range(version, self.version):
            if older in self.migrations:
                document = self.migrations[older](document)
        return document


def _checksum(document: Document) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def read_document(url: str, format: Format) -> Document | None:
    """Read a JSON file, or return None if it is missing or damaged."""
    try:
        return format.decode(storage.read_if_there(url), url)
    except (ValueError, KeyError, TypeError):
        return None


def write_document(url: str, format: Format, *, indent: int | None = None, **document: Any) -> None:
    storage.write(url, format.encode(document, indent))


def _canonical(value: Any) -> Any:
    if isinstance(value, BaseModel):
        value = {name: getattr(value, name) for name, field in type(value).model_fields.items() if not field.exclude}
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(name): _canonical(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def key_for(**parts: Any) -> str:
    """Return the SHA-256 hex digest of `parts` as canonical JSON, for use as a cache key.

    A field that is None is left out, so a new field with that default changes no key.
    """
    return _checksum(_canonical(parts))
