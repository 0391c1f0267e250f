"""A fold's model."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from pulmo_ray.base.checkpoints import load_strictly
from pulmo_ray.base.records import Bag
from pulmo_ray.mil.card import Architecture
from pulmo_ray.mil.foci import focus_mm
from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.registry import build_aggregator

# In bags of up to this many tiles, a feature keeps an offset of up to this many spreads.
_SMALL_BAG_TILES, _KEPT_OFFSET = 100, 3
_PIECE = {"cpu": 128, "cuda": 2**15}


class Model(nn.Module):
    """An aggregator on standardised features."""

    centre: Tensor
    gain: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, design: Architecture) -> None:
        super().__init__()
        self.task = design.make_task()
        self.net: Aggregator = build_aggregator(
            design.aggregator, design.width, design.outputs, design.settings, design.code
        )
        self.register_buffer("centre", torch.zeros(design.width))
        self.register_buffer("gain", torch.ones(design.width))
        self.register_buffer("shift", torch.zeros(design.outputs))
        self.register_buffer("scale", torch.ones(()), persistent=self.task.is_scaled)

    def standardise(self, bags: Iterable[Bag]) -> None:
        """Fit the offset and scale of each feature.

        Each bag counts once. The typical variance is added to each, so that a quiet feature is not blown up.

        The larger the bags, the more fully features are centred. With their offsets, a network underfits large bags.
        Without them, it learns the means of small bags by heart before its attention finds the tiles that matter.
        """
        moments, sizes = [], []
        for bag in bags:
            tiles = bag.embeddings[:: len(bag.embeddings) // 256 + 1].astype(np.float64)
            sizes.append(len(bag.embeddings))
            moments.append([tiles.mean(axis=0), (tiles**2).mean(axis=0)])
        mean, square = np.mean(moments, axis=0)
        variance = np.maximum(square - mean**2, 0)
        spread = np.sqrt(variance + variance.mean() + 1e-12)
        kept = _KEPT_OFFSET * spread * min(_SMALL_BAG_TILES / np.median(sizes), 1) ** 2
        self.centre.copy_(torch.from_numpy(mean - mean.clip(-kept, kept)))
        self.gain.copy_(torch.from_numpy(1 / spread))

    def forward(self, bag: Bag, target: Target | None = None) -> Output:
        device = self.centre.device
        stored, cells = torch.as_tensor(bag.embeddings, device=device), bag.cells
        return self.net(
            self._standardised(stored), None if cells is None else torch.as_tensor(cells, device=device), target
        )

    def _standardised(self, stored: Tensor) -> Tensor:
        """Standardise a bag.

        It goes piece by piece into the type that the network computes in, so no float32 copy of a bag is made.
        """
        kind = stored.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        tiles = torch.empty_like(stored, dtype=dtype)
        for source, piece in zip(stored.split(_PIECE[kind]), tiles.split(_PIECE[kind]), strict=True):
            piece.copy_(source.to(torch.float32, copy=True).sub_(self.centre).mul_(self.gain))
        return tiles

    @torch.no_grad()
    def logits(self, bags: Iterable[Bag]) -> Tensor:
        self.eval()
        return torch.stack([self(bag).logits.float() for bag in bags])

    def read_out(self, logits: Tensor) -> np.ndarray:
        """Turn logits [B, C] into the task's outputs."""
        return self.task.read_out((logits * self.scale - self.shift).detach().cpu().double().numpy())


def load_model(design: Architecture, data: bytes, where: str) -> Model:
    """Load a model from the content of a fold's file."""
    model = Model(design).eval()
    load_strictly(model, load(data), f"{where} does not fit {design.aggregator}")
    return model


@dataclass(frozen=True)
class Reading:
    """What the folds' models make of one bag, on average.

    Attributes:
        outputs: The task's outputs, such as probabilities.
        attention: [N], if the aggregator has any.
        tumour: [N], each tile's probability, if most of the models look for foci.
        focus_mm: The length of the largest focus, if it is known.
    """

    outputs: np.ndarray
    attention: np.ndarray | None
    tumour: np.ndarray | None
    focus_mm: float | None


@torch.no_grad()
def ensemble(models: list[Model], bag: Bag) -> Reading:
    outputs = [model(bag) for model in models]
    values = [model.read_out(output.logits.float()[None])[0] for model, output in zip(models, outputs, strict=True)]

    def mean_map(maps: list[Tensor | None]) -> np.ndarray | None:
        known = [own.cpu().double().numpy() for own in maps if own is not None]
        return np.mean(known, axis=0) if 2 * len(known) > len(maps) else None

    attention, tumour = mean_map([o.attention for o in outputs]), mean_map([o.tumour for o in outputs])
    return Reading(np.mean(values, axis=0), attention, tumour, None if tumour is None else focus_mm(bag, tumour))
