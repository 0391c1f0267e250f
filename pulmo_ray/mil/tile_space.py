"""The principal components of a fold's tiles, in which the quick aggregators work."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from pulmo_ray.base.records import Bag
from pulmo_ray.mil.interface import TrainingSet
from pulmo_ray.mil.linear import softened_gain

COMPONENTS = 128
_SAMPLED_TILES, _PIECE, _KEPT_BYTES = 16_000, 512, 2**30


def float_pieces(bag: Bag) -> Iterator[Tensor]:
    """Yield a bag's tiles in float32, in pieces that stay in the processor's cache."""
    for piece in torch.from_numpy(bag.embeddings).split(_PIECE):
        yield piece.float()


def closeness(points: Tensor, centres: Tensor) -> Tensor:
    """Minus half the squared distances [N, K], but for each point's own length."""
    return torch.addmm(-centres.square().sum(dim=1) / 2, points, centres.T)


def k_means(points: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Return centres [count, D]. They start far apart (k-means++), so that a rare kind of tile gets one too."""
    chosen, lengths = [int(rng.integers(len(points)))], points.square().sum(dim=1)
    distances = torch.full((len(points),), torch.inf)
    while len(chosen) < count:
        distances = distances.minimum(
            (lengths - 2 * points @ points[chosen[-1]] + lengths[chosen[-1]]).clamp(min=1e-12)
        )
        chosen.append(int(rng.choice(len(points), p=(distances.double() / distances.double().sum()).numpy())))
    centres = points[chosen]
    for _ in range(12):
        nearest = closeness(points, centres).max(dim=1).indices
        sizes = torch.bincount(nearest, minlength=count)[:, None]
        centres = torch.where(sizes > 0, torch.zeros_like(centres).index_add_(0, nearest, points) / sizes, centres)
    return centres


class TileSpace(nn.Module):
    """Tiles [N, D] to their leading components [N, P], whose variances average 1."""

    centre: Tensor
    axes: Tensor
    variances: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = min(width, COMPONENTS)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, self.size))
        self.register_buffer("variances", torch.ones(self.size))

    def forward(self, tiles: Tensor) -> Tensor:
        return (tiles - self.centre) @ self.axes

    def fit(self, data: TrainingSet) -> "ProjectedBags":
        """Fit the axes to a sample that has as many tiles from each bag."""
        each = max(_SAMPLED_TILES // len(data.truth), 4)
        drawn = [bag.embeddings[data.rng.permutation(len(bag.embeddings))[:each]] for bag in data.bags()]
        tiles = torch.from_numpy(np.concatenate(drawn)).float()
        gain = torch.from_numpy(softened_gain(tiles.numpy())).float()
        self.centre.copy_(tiles.mean(dim=0))
        scaled = (tiles - self.centre) * gain
        variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        variances, axes = variances.flip(0)[: self.size].clamp(min=0) + 1e-12, axes.flip(1)[:, : self.size]
        self.axes.copy_(gain[:, None] * axes / variances.mean().sqrt())
        self.variances.copy_(variances / variances.mean())
        return ProjectedBags(self, data, self(tiles), gain.double().numpy())


class ProjectedBags:
    """A training set in a tile space. Up to a gigabyte of it is kept, and the rest is projected again when needed.

    Attributes:
        sample: [S, P], tiles from all the bags.
        gain: [D], what standardises a tile's features.
        means: [bags, D], each bag's mean feature.
        cells: Each bag's cells.
    """

    def __init__(self, space: TileSpace, data: TrainingSet, sample: Tensor, gain: np.ndarray) -> None:
        self._space, self._data, self.sample, self.gain = space, data, sample, gain
        self._kept: dict[int, Tensor] = {}
        self.cells: list[np.ndarray | None] = []
        means, room = [], _KEPT_BYTES
        for row, bag in enumerate(data.bags()):
            points, mean = self._project(bag)
            means.append(mean)
            self.cells.append(bag.cells)
            if (room := room - points.nbytes) >= 0:
                self._kept[row] = points
        self.means = torch.stack(means).double().numpy()

    def _project(self, bag: Bag) -> tuple[Tensor, Tensor]:
        points, sums = zip(*((self._space(piece), piece.sum(dim=0)) for piece in float_pieces(bag)), strict=True)
        return torch.cat(points).half(), torch.stack(sums).sum(dim=0) / len(bag.embeddings)

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, row: int) -> Tensor:
        return (self._kept[row] if row in self._kept else self._project(self._data.bag(row))[0]).float()
