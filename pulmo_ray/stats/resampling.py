"""The one resampling engine, and the intervals made from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np
from scipy import special

from pulmo_ray.stats.metrics import CORRELATIONS, SMOOTH, UNBOUNDED, Statistic, point, ratio

Z = NormalDist().inv_cdf(0.975)
# Each block of replicates has its own seed, so the numbers are the same however blocks are shared out.
_BLOCK = 50
_CELLS = 2**20
Measure = Callable[[np.ndarray], np.ndarray]
Mapper = Callable[[Callable[[int], np.ndarray], Sequence[int]], Iterable[np.ndarray]]


def _counts(rng: np.random.Generator, patients: int) -> np.ndarray:
    return np.bincount(rng.integers(0, patients, patients), minlength=patients)


def _coins(rng: np.random.Generator, patients: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(rng.bytes(patients // 8 + 1), np.uint8), count=patients)


def _block(
    measure: Measure, draw: Callable[..., np.ndarray], cluster: np.ndarray, seed: tuple[int, ...], block: int
) -> np.ndarray:
    rng, patients = np.random.default_rng([*seed, block]), int(cluster.max()) + 1
    step, values = max(_CELLS // len(cluster), 1), []
    for start in range(0, _BLOCK, step):
        drawn = np.stack([draw(rng, patients) for _ in range(min(step, _BLOCK - start))], axis=1, dtype=float)
        values.append(measure(drawn[cluster]))
    return np.concatenate(values, axis=1)


@dataclass(frozen=True)
class Resampler:
    """The bootstrap and permutations, by patient.

    `cluster` [N] numbers each row's patient from 0. A `measure` takes weights [N, R] to values [K, R].
    """

    replicates: int = 1000
    permutations: int = 10_000
    seed: int = 0
    percentile: bool = False
    map: Mapper = map

    def bootstrap(self, measure: Measure, cluster: np.ndarray, stream: int = 0) -> np.ndarray:
        """Draw patients with replacement. The same `stream` draws the same ones, which pairs two models."""
        return self._run(partial(_block, measure, _counts, cluster, (self.seed, 0, stream)), self.replicates)

    def permute(self, measure: Measure, cluster: np.ndarray) -> np.ndarray:
        """Give each patient a weight of 0 or 1 by the toss of a coin."""
        return self._run(partial(_block, measure, _coins, cluster, (self.seed, 1, 0)), self.permutations)

    def _run(self, work: Callable[[int], np.ndarray], count: int) -> np.ndarray:
        return np.concatenate(list(self.map(work, range(-(-count // _BLOCK)))), axis=1)[:, :count]


def fold_allowance(folds: int) -> float:
    """Nadeau and Bengio's (2003) factor on the variance, for folds that share their training rows."""
    return 1 + folds / (folds - 1) if folds > 1 else 1.0


def wilson(share: np.ndarray, size: np.ndarray, critical: float | np.ndarray = Z) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(divide="ignore", invalid="ignore"):
        pull = critical**2 / size
        half = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
        low, high = (share + pull / 2 - half) / (1 + pull), (share + pull / 2 + half) / (1 + pull)
    return np.clip(low, 0, share), np.clip(high, share, 1)


def variance(replicates: np.ndarray) -> np.ndarray:
    """Compute each row's variance, over the replicates in which it is defined."""
    count = (~np.isnan(replicates)).sum(axis=1)
    centred = replicates - ratio(np.nansum(replicates, axis=1), count)[:, None]
    return ratio(np.nansum(centred**2, axis=1), count - 1)


def percentiles(replicates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = [np.nanpercentile(row, [2.5, 97.5]) if np.isfinite(row).any() else [np.nan] * 2 for row in replicates]
    low, high = np.array(ends).T
    return low, high


def permutation_p(observed: np.ndarray, null: np.ndarray, allowance: float = 1.0) -> np.ndarray:
    """Two-sided, counting the observed arrangement, so never 0."""
    as_large = np.abs(null) * np.sqrt(allowance) >= np.abs(observed)[:, None] - 1e-12
    return np.where(np.isnan(observed), np.nan, (1 + as_large.sum(axis=1)) / (1 + np.isfinite(null).sum(axis=1)))


@dataclass(frozen=True)
class Estimates:
    """Arrays [K], and the `replicates` [K, R]."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    replicates: np.ndarray


def estimate(
    statistic: Statistic, cluster: np.ndarray, resampler: Resampler, allowance: float = 1.0, stream: int = 0
) -> Estimates:
    """Wilson's interval on the sample size that the bootstrap variance implies (Korn and Graubard 1998).

    Near 0 and 1 that variance is too small, so the size is held to what independent rows would give. Where there
    is no variance at all, a patient's rows count as one.
    """
    value = point(statistic, len(cluster))
    replicates = resampler.bootstrap(statistic, cluster, stream)
    if resampler.percentile:
        return Estimates(value, *percentiles(replicates), replicates)
    spread = variance(replicates)
    most = np.where([metric in SMOOTH for metric, _ in statistic.keys], np.inf, statistic.sizes(np.ones(len(cluster))))
    implied = np.minimum(ratio(value * (1 - value), spread), most)
    varies = (spread > 1e-20) & (value * (1 - value) > 1e-12)
    size = np.where(varies, implied, statistic.sizes(1 / np.bincount(cluster)[cluster]))
    low, high = wilson(value, size / allowance)
    for index, (metric, _) in enumerate(statistic.keys):
        if metric in (*CORRELATIONS, *UNBOUNDED):
            error = np.sqrt(allowance * spread[index])
            low[index], high[index] = _transformed_interval(metric, value[index], error, int(cluster.max()) + 1)
    return Estimates(value, low, high, replicates)


def _transformed_interval(metric: str, value: float, error: float, patients: int) -> tuple[float, float]:
    """Student's interval on the scale on which a metric is nearly normal: Fisher's z, or the logarithm of an error."""
    if patients <= 3 or np.isnan(value):
        return np.nan, np.nan
    # A bootstrap's variance is too small on few patients.
    half = np.array([-1, 1]) * special.stdtrit(patients - 3, 0.975) * error * np.sqrt(patients / (patients - 3))
    if metric in CORRELATIONS:
        if error > 1e-10 and abs(value) < 1 - 1e-12:
            return tuple(np.tanh(np.arctanh(value) + half / (1 - value**2)))
        return tuple(2 * np.array(wilson(np.asarray((1 + value) / 2), np.asarray(patients))) - 1)
    size = value if metric == "mae" else 1 - value
    if not error > 1e-10 * size > 0:
        return np.nan, np.nan
    ends = size * np.exp((half / size).clip(-50, 50))
    return tuple(ends if metric == "mae" else 1 - ends[::-1])


def exchanged(statistic: Statistic, kept: np.ndarray) -> np.ndarray:
    """The difference after swapping rows that are not `kept`, from a statistic of one side stacked on the other."""
    return statistic(np.concatenate([kept, 1 - kept])) - statistic(np.concatenate([1 - kept, kept]))
