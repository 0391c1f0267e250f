"""Rank a cohort's slides by how far each is from the usual, in focus, ink, colour and size."""

import numpy as np
import pandas as pd

from pulmo_ray.base.records import INKED

# From this score a slide is an outlier. It is in robust standard deviations.
OUTLIER = 4.0
_BLURRED = 0.12
_LEAST_COHORT = 5


def _deviations(values: pd.Series, least_spread: float) -> pd.Series:
    """Measure from the median, by the median distance from it. A cohort that is very even makes no slide odd."""
    if values.count() < _LEAST_COHORT:
        return values * 0
    distance = values - values.median()
    return distance / max(1.4826 * distance.abs().median(), least_spread)


def score_outliers(slides: pd.DataFrame) -> pd.DataFrame:
    """Return each slide's `outlier_score`, and for an outlier the `outlier` reasons in words."""

    def logarithm(column: str) -> pd.Series:
        values = slides[column].astype(float)
        return np.log(values.where(values > 0))

    strength, ink = _deviations(logarithm("stain_strength"), 0.12), slides["ink"].astype(float)
    hue = np.hypot(*(_deviations(slides[column].astype(float), 0.02) for column in ("red_absorbed", "blue_absorbed")))
    focus = slides["focus"].astype(float)
    blur = -_deviations(np.log(focus + 0.01), 0.12)
    scores = pd.DataFrame(
        {
            "blurred": blur.mask(focus < _BLURRED, np.maximum(blur, OUTLIER)),
            "pen marks": (OUTLIER + 10 * ink).where(ink >= INKED),
            "pale": -strength,
            "dark": strength,
            "unusual colour": hue,
            "little tissue": -_deviations(logarithm("tiles"), np.log(20) / OUTLIER),
            "no tiles": (slides["tiles"] == 0) * 2 * OUTLIER,
        }
    )
    reasons = [", ".join(scores.columns[row]) for row in (scores >= OUTLIER).to_numpy()]
    return pd.DataFrame({"outlier_score": scores.max(axis=1).round(1), "outlier": reasons})
