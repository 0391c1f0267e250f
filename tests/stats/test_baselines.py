import numpy as np
import pytest

from pulmo_ray.evaluation.metrics import headline_estimate
from pulmo_ray.stats.resampling import Resampler
from tests.support import classified, survival


def test_within_sites_only_pairs_of_one_site_count():
    rng = np.random.default_rng(0)
    site = rng.integers(3, size=300)
    label, score = rng.random(300) < 0.1 + 0.4 * site, (site + rng.random(300)) / 3
    pairs = (site[:, None] == site) & label[:, None] & ~label
    assert headline_estimate(classified(label, score), Resampler(100), site)[0] == pytest.approx(
        (score[:, None] > score)[pairs].mean()
    )
    time = rng.exponential(3.0 - site)
    pairs = (site[:, None] == site) & label[:, None] & (time[:, None] < time)
    assert headline_estimate(survival(time, label, score), Resampler(100), site)[0] == pytest.approx(
        (score[:, None] > score)[pairs].mean()
    )
