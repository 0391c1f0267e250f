"""Which tile stands at each position of each step's global batch."""

from functools import lru_cache

import numpy as np

_RUN = 8


class Order:
    """The order in which tiles are trained on.

    Every epoch is a fresh permutation of runs of neighbouring tiles, each of which is one read from a shard.

    Each position in the batch takes `run` runs at a time, and deals their tiles out over a `window` of steps. So a
    worker reads only what it uses, and no two tiles of a batch are of one run. A small corpus has runs of one.
    """

    def __init__(self, tiles: int, batch: int, seed: int) -> None:
        self.tiles, self.batch, self.seed = tiles, batch, seed
        self.run = _RUN if tiles >= 20 * batch * _RUN**2 else 1
        self.window, self._runs = self.run**2, -(-tiles // self.run)
        self._epoch = lru_cache(2)(lambda epoch: np.random.default_rng([seed, 0, epoch]).permutation(self._runs))

    def lane(self, window: int, position: int) -> np.ndarray:
        """The tile for each step of a window. The corpus's last run is filled from its start."""
        places = (window * self.batch + position) * self.run + np.arange(self.run)
        runs = np.array([self._epoch(place // self._runs)[place % self._runs] for place in places.tolist()])
        tiles = (runs[:, None] * self.run + np.arange(self.run)).ravel() % self.tiles
        return np.random.default_rng([self.seed, 1, window, position]).permutation(tiles)
