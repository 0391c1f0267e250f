"""The baseline without attention."""

from torch import Tensor, nn

from pulmo_ray.mil.interface import Aggregator, Output, Target


class Mean(Aggregator):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, outputs)

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        return Output(self.classifier(tiles.mean(dim=0)))
