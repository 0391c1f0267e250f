"""The state of a training run as one safetensors file, with its other facts as JSON in a tensor."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from pulmo_ray.base.documents import Document, Format

FORMAT = Format(2, migrations={1: lambda facts: facts | {"tensors": None}}, checksum_since=2)


@dataclass(frozen=True)
class State:
    """A saved state. It `is_verified` unless it is of version 1, whose tensors have no checksum."""

    tensors: dict[str, Tensor]
    facts: Document
    is_verified: bool


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def pack_state(tensors: dict[str, Tensor], **facts: Any) -> bytes:
    text = FORMAT.encode(facts | {"tensors": _checksum(tensors)})
    return save(tensors | {"facts": torch.frombuffer(bytearray(text), dtype=torch.uint8)})


def unpack_state(data: bytes, where: str) -> State | None:
    """Return the state in a file's content, or None if it is damaged."""
    try:
        tensors = load(data)
        facts = FORMAT.decode(tensors.pop("facts").numpy().tobytes(), where)
    except (SafetensorError, ValueError, KeyError):
        return None
    checksum = facts.pop("tensors")
    if checksum is not None and checksum != _checksum(tensors):
        return None
    return State(tensors, facts, is_verified=checksum is not None)
