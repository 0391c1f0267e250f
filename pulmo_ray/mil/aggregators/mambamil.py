"""MambaMIL (Yang et al. 2024): two residual Mamba layers, each of which also scans the tiles in strides."""

from torch import Tensor, nn

from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import HIDDEN, attention_scores, pool, projection
from pulmo_ray.mil.mamba import Mamba


class MambaMil(Aggregator):
    """A `rate` of 1 leaves the reordering out."""

    def __init__(self, width: int, outputs: int, rate: int) -> None:
        super().__init__()
        self.feature = projection(width, nn.GELU())
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(HIDDEN), Mamba(HIDDEN, stride=rate)) for _ in range(2))
        self.norm, self.attention = nn.LayerNorm(HIDDEN), attention_scores()
        self.classifier = nn.Linear(HIDDEN, outputs)

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        hidden = self.feature(tiles)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        hidden = self.norm(hidden)
        attention, pooled = pool(self.attention(hidden), hidden)
        return Output(self.classifier(pooled[0]), attention[0])
