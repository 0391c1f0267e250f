"""DSMIL (Li et al. 2021). Both streams train on the task's own loss, so that probabilities sum to 1."""

from torch import Tensor, nn

from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import pool


class Dsmil(Aggregator):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.instance = nn.Linear(width, outputs)
        self.query = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.Tanh())
        self.classifier = nn.Linear(outputs * width, outputs)

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        best, critical = self.instance(tiles).max(dim=0)  # Each class's critical tile.
        queries = self.query(tiles)
        attention, pooled = pool(queries @ queries[critical].T / 128**0.5, tiles)
        logits = self.classifier(pooled.flatten())
        return Output(logits, attention[logits.argmax()], target.loss(best) if target else 0.0)
