"""The folder that pretraining leaves: a PEFT adapter, and a record of its base and of the slides that it saw."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.cache import NodeCache
from pulmo_ray.base.documents import Format, read_document, write_document
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import PretrainingSlides, Record

FORMAT = Format(1)
RECORD, WEIGHTS, CONFIG = "pretraining.json", "adapter_model.safetensors", "adapter_config.json"


class AdapterRecord(Record):
    """What an adapter was made from.

    `base` is as --encoder takes it, and `base_location` as --weights does. Weights are named by their SHA-256.

    `tile_um` is the base's field of view when the adapter was made.
    """

    base: str
    base_location: str | None
    base_weights: str
    weights: str
    settings: dict[str, Any]
    seen: PretrainingSlides
    base_tensors: str = ""
    tile_um: float = 128.0


def write_adapter(folder: str, weights: bytes, config: bytes, seen: PretrainingSlides, **facts: Any) -> None:
    """The record goes last, and vouches for the weights."""
    storage.write(storage.join(folder, WEIGHTS), weights)
    storage.write(storage.join(folder, CONFIG), config)
    digest = hashlib.sha256(weights).hexdigest()
    write_document(storage.join(folder, RECORD), FORMAT, **facts, weights=digest, seen=seen.as_lists())


def read_record(folder: str) -> AdapterRecord | None:
    if not storage.stat(url := storage.join(folder, RECORD)):
        return None
    try:
        return AdapterRecord(**read_document(url, FORMAT) or {})
    except ValueError:
        raise InputError(f"{url} is damaged. Copy it again, or delete it and run `pulmo pretrain` again.") from None


def local_weights(folder: str, record: AdapterRecord) -> Path:
    data = storage.read_if_there(url := storage.join(folder, WEIGHTS))
    if hashlib.sha256(data).hexdigest() != record.weights:
        raise InputError(f"{url} is missing or damaged. Copy it again.")
    if not storage.is_remote(url):
        return Path(url)
    with NodeCache("adapters", 10).hold(record.weights, len(data), lambda to: (to / WEIGHTS).write_bytes(data)) as copy:
        return copy / WEIGHTS


def read_alpha(folder: str) -> float:
    """Read LoRA's alpha, which scales the adapter's weights, from its PEFT config."""
    url = storage.join(folder, CONFIG)
    try:
        config = json.loads(storage.read_if_there(url))
        alpha = float(config["lora_alpha"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{url} is missing or damaged. Copy it again.") from None
    if not 0 < alpha < math.inf or config.get("use_rslora") or config.get("alpha_pattern"):
        raise InputError(f"{url}: only one lora_alpha above 0 is supported, without use_rslora or alpha_pattern.")
    return alpha
