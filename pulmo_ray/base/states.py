"""The state of a training run as one versioned safetensors file, with its other facts as JSON in a tensor."""

import json
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from pulmo_ray.base.documents import require_format


def pack_state(tensors: dict[str, Tensor], format: int, **facts: Any) -> bytes:
    text = json.dumps({"format": format, **facts}).encode()
    return save(tensors | {"facts": torch.frombuffer(bytearray(text), dtype=torch.uint8)})


def unpack_state(data: bytes, known_format: int, where: str) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """None for a file that is damaged. One of another format is refused."""
    try:
        tensors = load(data)
        facts = json.loads(tensors.pop("facts").numpy().tobytes())
        require_format(facts["format"], known_format, where)
    except (SafetensorError, ValueError, KeyError):
        return None
    return tensors, facts
