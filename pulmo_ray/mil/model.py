"""A fold's model."""

from collections.abc import Iterable

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from pulmo_ray.base.checkpoints import load_strictly
from pulmo_ray.base.records import Bag
from pulmo_ray.mil.card import Architecture
from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.registry import build_aggregator

_KEPT_OFFSET = 3


class Model(nn.Module):
    """An aggregator on standardised features."""

    centre: Tensor
    gain: Tensor
    shift: Tensor

    def __init__(self, design: Architecture) -> None:
        super().__init__()
        self.task = design.make_task()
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

    def forward(self, bag: Bag, target: Target | None = None) -> Output:
        device = self.centre.device
        tiles = (
            torch.from_numpy(bag.embeddings).to(device).to(torch.float32, copy=True).sub_(self.centre).mul_(self.gain)
        )
        return self.net(tiles, None if bag.cells is None else torch.from_numpy(bag.cells).to(device), target)

    @torch.no_grad()
    def logits(self, bags: Iterable[Bag]) -> Tensor:
        self.eval()
        return torch.stack([self(bag).logits.float() for bag in bags])

    def read_out(self, logits: Tensor) -> np.ndarray:
        """Turn logits [B, C] into the task's outputs."""
        return self.task.read_out((logits - self.shift).detach().cpu().double().numpy())


def load_model(design: Architecture, data: bytes, where: str) -> Model:
    """From the content of a fold's file."""
    model = Model(design).eval()
    load_strictly(model, load(data), f"{where} does not fit {design.aggregator}")
    return model


@torch.no_grad()
def ensemble(models: list[Model], bag: Bag) -> tuple[np.ndarray, np.ndarray | None]:
    """The models' mean probabilities or risk, and their mean attention [N] if they have any."""
    outputs = [model(bag) for model in models]
    values = [model.read_out(output.logits.float()[None])[0] for model, output in zip(models, outputs, strict=True)]
    maps = [output.attention.cpu().double().numpy() for output in outputs if output.attention is not None]
    return np.mean(values, axis=0), np.mean(maps, axis=0) if maps else None
