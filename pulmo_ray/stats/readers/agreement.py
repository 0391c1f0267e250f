"""Fleiss' kappa between readers, with cases as the unit of resampling."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.stats.metrics import ratio
from pulmo_ray.stats.readers.models import Row
from pulmo_ray.stats.readers.reads import CONDITIONS
from pulmo_ray.stats.resampling import Resampler, Z, estimate, exchanged, permutation_p, variance


class Kappa:
    """Fleiss's kappa, in a form that can be resampled.

    (kappa + 1) / 2, which lies between 0 and 1, from `counts` [cases, diagnoses] of two or more readers each.
    """

    overall_is_mean = False

    def __init__(self, counts: np.ndarray) -> None:
        self.keys = [("fleiss_kappa", "")]
        readers = counts.sum(axis=1)
        self._agreement = (counts * (counts - 1)).sum(axis=1) / (readers * (readers - 1))
        self._shares = (counts / readers[:, None]).T

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        total = weights.sum(axis=0)
        chance = ((self._shares @ weights / total) ** 2).sum(axis=0)
        kappa = ratio(self._agreement @ weights / total - chance, (1 - chance).round(12))
        return np.clip((kappa[None] + 1) / 2, 0, 1)

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        return weights.sum(keepdims=True)


def agreement(reads: pd.DataFrame, resampler: Resampler) -> Iterator[tuple[str, str | None, Row]]:
    """Analysis, condition and result, over the cases that two or more readers read in each condition."""
    counts = reads.groupby(["assisted", "case", "diagnosis"]).size().unstack(fill_value=0)
    counts = counts[counts.sum(axis=1) >= 2]
    cases = counts.index.get_level_values("case")
    counts = counts[cases.duplicated(keep=False)]
    if counts.empty:
        yield "fleiss_kappa", None, {"n": 0, "note": "Undefined: no case has two readers in each condition"}
        return
    sides = [counts.loc[assisted].to_numpy(float) for assisted in (False, True)]
    cluster = np.arange(len(sides[0]))
    found = [estimate(Kappa(side), cluster, resampler) for side in sides]
    for condition, kappa in zip(CONDITIONS, found, strict=True):
        value, low, high = (2 * end[0] - 1 for end in (kappa.value, kappa.low, kappa.high))
        note = "Undefined: every read gives one diagnosis" if np.isnan(value) else ""
        yield "fleiss_kappa", condition, {"estimate": value, "low": low, "high": high, "n": len(cluster), "note": note}
    change = found[1].value - found[0].value
    half = 2 * Z * np.sqrt(variance(found[1].replicates - found[0].replicates))[0] or np.nan
    null = resampler.permute(partial(exchanged, Kappa(np.concatenate(sides[::-1]))), cluster)
    row = {"estimate": 2 * change[0], "low": 2 * change[0] - half, "high": 2 * change[0] + half, "n": len(cluster)}
    yield "fleiss_kappa_difference", None, row | {"p": permutation_p(change, null)[0]}
