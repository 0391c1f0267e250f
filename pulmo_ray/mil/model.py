"""A fold's model, and the folder that holds the ensemble."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from pulmo_ray.base import storage
from pulmo_ray.base.checkpoints import load_strictly
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import Bag, Recipe, Record, require_format
from pulmo_ray.base.tables import fold_spelling
from pulmo_ray.mil.interface import Aggregator, Lesson, Output
from pulmo_ray.mil.objectives import read_out
from pulmo_ray.mil.registry import build_aggregator

FORMAT = 1
_KEPT_OFFSET = 3


class Architecture(Record):
    aggregator: str
    settings: dict[str, Any]
    width: int
    outputs: int
    task: Literal["classification", "survival"]


class Model(nn.Module):
    """An aggregator on standardised features."""

    centre: Tensor
    gain: Tensor
    shift: Tensor

    def __init__(self, design: Architecture) -> None:
        super().__init__()
        self.is_survival = design.task == "survival"
        self.net: Aggregator = build_aggregator(design.aggregator, design.width, design.outputs, design.settings)
        self.register_buffer("centre", torch.zeros(design.width))
        self.register_buffer("gain", torch.ones(design.width))
        self.register_buffer("shift", torch.zeros(design.outputs))

    def standardise(self, bags: Iterable[Bag]) -> None:
        """Each bag counts once. The typical variance is added to each, so that a quiet feature is not blown up.

        Only large offsets are removed. On centred features a model learns the bags' means by heart before its
        attention finds the tiles that matter.
        """
        moments = []
        for bag in bags:
            tiles = bag.embeddings[:: len(bag.embeddings) // 256 + 1].astype(np.float64)
            moments.append([tiles.mean(axis=0), (tiles**2).mean(axis=0)])
        mean, square = np.mean(moments, axis=0)
        variance = np.maximum(square - mean**2, 0)
        spread = np.sqrt(variance + variance.mean() + 1e-12)
        self.centre.copy_(torch.from_numpy(mean - mean.clip(-_KEPT_OFFSET * spread, _KEPT_OFFSET * spread)))
        self.gain.copy_(torch.from_numpy(1 / spread))

    def forward(self, bag: Bag, lesson: Lesson | None = None) -> Output:
        device = self.centre.device
        tiles = (
            torch.from_numpy(bag.embeddings).to(device).to(torch.float32, copy=True).sub_(self.centre).mul_(self.gain)
        )
        return self.net(tiles, None if bag.cells is None else torch.from_numpy(bag.cells).to(device), lesson)

    @torch.no_grad()
    def logits(self, bags: Iterable[Bag]) -> Tensor:
        self.eval()
        return torch.stack([self(bag).logits.float() for bag in bags])

    def read_out(self, logits: Tensor) -> np.ndarray:
        return read_out(logits - self.shift, self.is_survival)


class ModelCard(Architecture):
    """model.json. `patients` are hashed with `salt`; `weights` holds the SHA-256 of each fold's file."""

    format: int = FORMAT
    target: str
    classes: tuple[str, ...]
    positive: str | None
    bag: str
    recipe: Recipe
    thresholds: dict[str, float]
    weights: list[str]
    salt: str
    patients: list[str]
    fingerprints: list[str]


def hash_patient(salt: str, patient: str) -> str:
    return hashlib.sha256(f"{salt}:{fold_spelling(patient)}".encode()).hexdigest()[:32]


def write_model(folder: str, states: list[dict[str, Tensor]], **facts: Any) -> None:
    """The card goes last, and vouches for the other files."""
    files = [save(state) for state in states]
    for fold, data in enumerate(files):
        storage.write(storage.join(folder, f"fold_{fold}.safetensors"), data)
    card = ModelCard(weights=[hashlib.sha256(data).hexdigest() for data in files], **facts)
    storage.write(storage.join(folder, "model.json"), card.model_dump_json(indent=1).encode())
    fold = len(files)
    while storage.stat(stale := storage.join(folder, f"fold_{fold}.safetensors")):
        storage.delete(stale)
        fold += 1


def read_model(folder: str) -> tuple[ModelCard, list[Model]]:
    try:
        facts = json.loads(storage.read(url := storage.join(folder, "model.json")))
        require_format(facts["format"], FORMAT, url)
        card, models = ModelCard(**facts), []
        for fold, digest in enumerate(card.weights):
            data = storage.read(url := storage.join(folder, f"fold_{fold}.safetensors"))
            if hashlib.sha256(data).hexdigest() != digest:
                raise ValueError("it is not the file that was written")
            models.append(Model(card).eval())
            load_strictly(models[-1], load(data), f"{url} does not fit {card.aggregator}")
    except FileNotFoundError:
        raise InputError(f"{url}: no such file. Give the model folder of a finished run.") from None
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"{url} is damaged ({str(error).splitlines()[0]}). Copy it again, or train again.") from error
    return card, models
