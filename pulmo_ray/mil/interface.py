"""What every aggregator takes and returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pulmo_ray.base.records import Bag
from pulmo_ray.base.threads import map_ahead
from pulmo_ray.mil.linear import LinearFit
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.tasks.registry import AnyTask


@dataclass(frozen=True)
class Target:
    """What is known of a bag in training: its class, if it has one, and the loss of any logits for it."""

    label: int | None
    loss: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Output:
    """What an aggregator makes of one bag.

    Attributes:
        logits: [C].
        attention: [N], which sums to 1.
        auxiliary: A loss to add to that of the logits.
        tumour: [N], each tile's probability of being part of a focus, from aggregators that look for foci.
    """

    logits: Tensor
    attention: Tensor | None = None
    auxiliary: Tensor | float = 0.0
    tumour: Tensor | None = None


class Aggregator(nn.Module):
    """A model of bags. It is built from the features' width, the number of logits, and its settings."""

    # Each stage is a whole fit, and starts from the best weights of the one before.
    stages = 1
    class_weights = False

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        """Score one bag. `tiles` [N, D] in raster order; `cells` [N, 2] holds their column and row, where known."""
        raise NotImplementedError

    def load_released(self, path: Path) -> None:
        raise NotImplementedError

    def begin_stage(self, stage: int) -> None:
        pass

    def after_update(self) -> None:
        pass

    def finish(self) -> None:
        """Drop what only training needs."""


@dataclass(frozen=True)
class TrainingSet:
    """All that a fold may learn from: its training and validation rows. `bag` opens a row's bag by its place."""

    task: AnyTask
    truth: Predictions
    bag: Callable[[int], Bag]
    rng: np.random.Generator

    def bags(self) -> Iterator[Bag]:
        return map_ahead(self.bag, range(len(self.truth)))


class Solver(Aggregator):
    """An aggregator that is fitted in one go, without epochs. Its logits are linear in a description of the bag.

    It needs no rows set aside, since it scores each one with a fit that leaves that patient out.
    """

    classifier: nn.Linear

    def solve(self, data: TrainingSet) -> np.ndarray:
        """Fit the model, and return the held-out scores [N, K] of the rows."""
        raise NotImplementedError

    @torch.no_grad()
    def adopt(self, fit: LinearFit) -> np.ndarray:
        """Make a fit the classifier, and return its held-out scores."""
        self.classifier.weight.copy_(torch.from_numpy(fit.weight.T))
        self.classifier.bias.copy_(torch.from_numpy(fit.bias))
        return fit.held_out
