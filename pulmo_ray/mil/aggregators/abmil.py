"""Attention-based MIL (Ilse et al. 2018), with the sizes and parameter names of PulmoFoundation's heads."""

from torch import Tensor, nn

from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import HIDDEN, attention_scores, pool, projection


class Abmil(Aggregator):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.feature = projection(width)
        self.attention = attention_scores()
        self.classifier = nn.Sequential(nn.Linear(HIDDEN, outputs))

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        hidden = self.feature(tiles)
        attention, pooled = pool(self.attention(hidden), hidden)
        return Output(self.classifier(pooled[0]), attention[0])
