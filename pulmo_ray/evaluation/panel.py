"""The summary of a panel: each target's score, and whether it is above chance."""

import numpy as np
import pandas as pd
from scipy import special

from pulmo_ray.evaluation.comparison import holm
from pulmo_ray.report import figures
from pulmo_ray.report.evaluation import with_intervals
from pulmo_ray.report.page import Picture, Section, p_text
from pulmo_ray.stats.metrics import CORRELATIONS, metric_name, ratio
from pulmo_ray.stats.predictions import OVERALL
from pulmo_ray.stats.resampling import Z
from pulmo_ray.stats.scores import ALL
from pulmo_ray.tasks.registry import AnyTask


def panel_table(metrics: dict[str, pd.DataFrame], kind: type[AnyTask]) -> pd.DataFrame:
    """Tabulate the headline of each target's table of metrics, with p against chance and Holm's adjustment."""
    every = pd.concat(metrics, names=["target"]).reset_index("target")
    rows = every[(every["group"] == ALL) & (every["class"] == OVERALL) & (every["metric"] == kind.headline)]
    table = rows[["target", "metric", "value", "low", "high", "n", "patients"]].reset_index(drop=True)
    p = _p_against(kind.chance, table, is_correlation=kind.headline in CORRELATIONS)
    return table.assign(p=p, p_adjusted=holm(pd.Series(p)))


def _p_against(chance: float, table: pd.DataFrame, is_correlation: bool) -> np.ndarray:
    """The two-sided score test that agrees with each interval: p is 0.05 where that just reaches `chance`."""
    value, low, high = table[["value", "low", "high"]].to_numpy(float).T
    end = np.where(value >= chance, low, high)
    if is_correlation:
        value, end, chance = (1 + value) / 2, (1 + end) / 2, (1 + chance) / 2
    size = ratio(Z**2 * end * (1 - end), (value - end) ** 2)
    p = 2 * special.ndtr(-np.abs(value - chance) * np.sqrt(size / (chance * (1 - chance))))
    return np.maximum(p, np.finfo(float).tiny)


def panel_lead(table: pd.DataFrame) -> list[str]:
    texts = zip(table["target"], table["metric"], with_intervals(table), table["p_adjusted"], strict=True)
    return [
        f"{target}: {metric_name(metric)} {score.replace(chr(160), ' ')}, adjusted p {p_text(p) or 'undefined'}"
        for target, metric, score, p in texts
    ]


def panel_section(table: pd.DataFrame, kind: type[AnyTask], figure: str = "panel") -> Section:
    table, name = table.sort_values("value", ascending=False), metric_name(kind.headline)
    names = [f"{target[:30]} (p {p_text(p) or '–'})" for target, p in table[["target", "p_adjusted"]].to_numpy()]
    drawn = figures.forest(names, table[["value", "low", "high"]].to_numpy(), f"{name} (95% CI)", kind.chance)
    shown = table[["target", "n", "patients"]].assign(
        **{name: with_intervals(table)}, p=table["p"].map(p_text), adjusted_p=table["p_adjusted"].map(p_text)
    )
    text = (
        "Each target has its own model, on the same folds. p is against chance, and Holm's adjustment is over the "
        "targets."
    )
    return Section("Panel", text, shown, [Picture(figure, "With adjusted p. Dashed: chance.", drawn)])
