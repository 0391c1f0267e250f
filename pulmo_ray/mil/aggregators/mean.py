"""The baseline: a ridge regression on the mean of a bag's tiles."""

import numpy as np
import torch
from torch import Tensor, nn

from pulmo_ray.base.records import Bag
from pulmo_ray.mil.interface import Output, Solver, Target, TrainingSet
from pulmo_ray.mil.linear import fit_linear, softened_gain
from pulmo_ray.mil.tile_space import float_pieces


def _mean_of(bag: Bag) -> np.ndarray:
    sums = torch.stack([piece.sum(dim=0) for piece in float_pieces(bag)])
    return sums.double().sum(dim=0).numpy() / len(bag.embeddings)


class Mean(Solver):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, outputs)

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        return Output(self.classifier(tiles.mean(dim=0)))

    def solve(self, data: TrainingSet) -> np.ndarray:
        features = np.stack([_mean_of(bag) for bag in data.bags()])
        return self.adopt(fit_linear(data.task, data.truth, features, softened_gain(features)))
