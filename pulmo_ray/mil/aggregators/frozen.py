"""TITAN and PRISM, run by their makers' code and never trained: a ridge regression on the slide's embedding."""

import hashlib
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.hub_code import hub_model
from pulmo_ray.mil.interface import Output, Solver, Target, TrainingSet
from pulmo_ray.mil.linear import fit_linear, softened_gain
from pulmo_ray.mil.registry import AGGREGATORS

# Every fold sees the same bags, so a process embeds each only once.
_embeddings: dict[tuple[str, bytes], Tensor] = {}
_TILE_PX = 512


class _Frozen(Solver):
    name: ClassVar[str]
    size: ClassVar[int]

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(self.size, outputs)

    def _encode(self, model: Any, tiles: Tensor, cells: Tensor | None) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def _embed(self, tiles: Tensor, cells: Tensor | None) -> Tensor:
        content = hashlib.sha256(
            tiles.cpu().numpy().tobytes() + (b"" if cells is None else cells.cpu().numpy().tobytes())
        )
        if (key := (self.name, content.digest())) not in _embeddings:
            model = hub_model(AGGREGATORS[self.name].repo).to(tiles.device)
            _embeddings[key] = self._encode(model, tiles[None], cells)[0].float().cpu()
        return _embeddings[key].to(tiles.device)

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        return Output(self.classifier(self._embed(tiles, cells)))

    def solve(self, data: TrainingSet) -> np.ndarray:
        rows = [
            self._embed(torch.tensor(bag.embeddings).float(), None if bag.cells is None else torch.tensor(bag.cells))
            for bag in data.bags()
        ]
        features = torch.stack(rows).double().numpy()
        return self.adopt(fit_linear(data.task, data.truth, features, softened_gain(features)))


class Titan(_Frozen):
    name, size = "titan", 768

    def _encode(self, model: Any, tiles: Tensor, cells: Tensor | None) -> Tensor:
        if cells is None:
            raise InputError("titan needs the tiles' positions, which were not imported.")
        return model.encode_slide_from_patch_features(tiles, cells[None].long() * _TILE_PX, _TILE_PX)


class Prism(_Frozen):
    name, size = "prism", 1280

    def _encode(self, model: Any, tiles: Tensor, cells: Tensor | None) -> Tensor:
        return model.slide_representations(tiles)["image_embedding"]
