"""What every aggregator takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn


@dataclass(frozen=True)
class Target:
    """What is known of a bag in training: its class, if it has one, and the loss of any logits for it."""

    label: int | None
    loss: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Output:
    """`logits` [C]; `attention` [N], which sums to 1; and an `auxiliary` loss to add to that of the logits."""

    logits: Tensor
    attention: Tensor | None = None
    auxiliary: Tensor | float = 0.0


class Aggregator(nn.Module):
    """Built from the features' width, the number of logits, and its settings."""

    # Each stage is a whole fit, and starts from the best weights of the one before.
    stages = 1
    class_weights = False

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        """`tiles` [N, D] in raster order; `cells` [N, 2] holds their column and row, where known."""
        raise NotImplementedError

    def load_released(self, path: Path) -> None:
        raise NotImplementedError

    def begin_stage(self, stage: int) -> None:
        pass

    def after_update(self) -> None:
        pass

    def finish(self) -> None:
        """Drop what only training needs."""
