"""How unlike a model's training bags a new bag is.

The distance is Mahalanobis's, of the bag's mean feature, under the covariance of the training tiles: their leading
components, and one variance for all other directions. A change in the mix of familiar tissue therefore counts for
little, and a move in a direction in which tiles never differed counts for much. No patient's features are stored.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from safetensors.numpy import load, save

from pulmo_ray.base.records import Bag
from pulmo_ray.mil.linear import softened_gain

MOST_BAGS, LEAST_PATIENTS = 300, 10
_COMPONENTS, _SAMPLED_TILES, _PARTS = 64, 4000, 5
# The limit is this many SDs above the mean log distance of patients who were left out.
_LIMIT_SDS = 2.5


def _mean_of(bag: Bag) -> np.ndarray:
    return bag.embeddings[:: len(bag.embeddings) // 2048 + 1].mean(axis=0, dtype=np.float32)


@dataclass(frozen=True)
class Reference:
    """What the training bags are like.

    `axes` [D, K] are of features that are centred and multiplied by `gain`.

    The last of `variances` is the rest's.
    """

    centre: np.ndarray
    gain: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def of_tiles(cls, tiles: np.ndarray, centre: np.ndarray) -> "Reference":
        gain = softened_gain(tiles).astype(np.float32)
        scaled, count = (tiles - centre) * gain, max(min(_COMPONENTS, tiles.shape[1] // 2, len(tiles) // 4), 1)
        # A few power iterations find the leading components far sooner than a full decomposition.
        axes = np.random.default_rng(0).standard_normal((tiles.shape[1], count), np.float32)
        for _ in range(3):
            axes = np.linalg.qr(scaled.T @ (scaled @ axes))[0]
        variances, turn = np.linalg.eigh((along := scaled @ axes).T @ along / len(tiles))
        rest = ((scaled**2).sum() / len(tiles) - variances.sum()) / max(tiles.shape[1] - count, 1)
        return cls(centre, gain, axes @ turn, np.r_[variances, rest].clip(max(rest, 1e-6)))

    def _distances(self, means: np.ndarray) -> np.ndarray:
        scaled = (means - self.centre) * self.gain
        along = scaled @ self.axes
        rest = ((scaled - along @ self.axes.T) ** 2).sum(axis=1, keepdims=True)
        return np.sqrt((np.c_[along**2, rest] / self.variances).sum(axis=1))

    def distance(self, bag: Bag) -> float:
        """Return a bag's distance, as a multiple of the limit. Above 1, it is unlike the training bags."""
        return round(float(self._distances(_mean_of(bag)[None])[0]), 3)

    def to_bytes(self) -> bytes:
        return save({name: np.ascontiguousarray(value, np.float32) for name, value in vars(self).items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Reference":
        return cls(**load(data))


def fit_reference(bags: Iterable[Bag], patient: np.ndarray) -> Reference:
    """Fit the reference of a cohort. `patient` numbers each bag's patient from 0."""
    rng, each, means, drawn = np.random.default_rng(0), max(_SAMPLED_TILES // len(patient), 1), [], []
    for bag in bags:
        means.append(_mean_of(bag))
        drawn.append(bag.embeddings[rng.permutation(len(bag.embeddings))[:each]].astype(np.float32))
    centres, tiles, part = np.array(means), np.concatenate(drawn), patient % _PARTS
    part_of_tile, held_out = np.repeat(part, list(map(len, drawn))), np.zeros(len(patient))
    for number in np.unique(part):
        others = Reference.of_tiles(tiles[part_of_tile != number], centres[part != number].mean(axis=0))
        held_out[part == number] = np.log(others._distances(centres[part == number]) + 1e-6)
    limit = np.exp(held_out.mean() + _LIMIT_SDS * held_out.std(ddof=1))
    whole = Reference.of_tiles(tiles, centres.mean(axis=0))
    return replace(whole, variances=whole.variances * limit**2)
