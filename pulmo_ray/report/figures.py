"""Figures for a paper's column, as SVG whose text can still be edited."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's colours, which survive colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
_REFERENCE: dict[str, Any] = {"color": "#888888", "linewidth": 0.8, "linestyle": "--", "zorder": 1}
_STYLE: Any = {
    "font.size": 8,
    "svg.fonttype": "none",
    "svg.hashsalt": "pulmo",
    "text.parse_math": False,  # A class may have $ in its name.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.4,
}
MAX_CURVES, MAX_FOREST_ROWS = len(_COLOURS), 60
_MAX_DOTS = 5000
# Journals' widths of 89 and 183 mm, in inches.
_ONE_COLUMN, _TWO_COLUMNS = 89 / 25.4, 183 / 25.4
P = ParamSpec("P")


def _svg(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, bytes]:
    @wraps(draw)
    def render(*args: P.args, **options: P.kwargs) -> bytes:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw the text.
            figure, buffer = Figure(figsize=(_ONE_COLUMN, 3.3), layout="constrained"), io.BytesIO()
            draw(figure.subplots(), *args, **options)
            figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        return buffer.getvalue()

    return render


def _short(name: str, length: int = 28) -> str:
    """XML cannot hold control characters."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= length else name[: length - 1] + "…"


def _curves(table: pd.DataFrame, by: str = "class") -> Iterator[tuple[str, pd.DataFrame, str]]:
    for (name, rows), colour in zip(table.groupby(by, sort=False), _COLOURS, strict=False):
        yield str(name), rows, colour


def _legend(axes: Axes, place: Any) -> None:
    lines = [line for line in axes.lines if line.get_gid() == "named"]
    axes.legend(lines, [str(line.get_label()) for line in lines], loc=place)


@_svg
def roc(axes: Axes, curves: pd.DataFrame, aucs: dict[str, float]) -> None:
    axes.plot([0, 1], [0, 1], **_REFERENCE)
    for name, rows, colour in _curves(curves):
        label = f"{_short(name)}, AUC {aucs[name]:.3f}" if np.isfinite(aucs[name]) else f"{_short(name)}, undefined"
        axes.plot(1 - rows["specificity"], rows["sensitivity"], color=colour, label=label, gid="named")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(axes, "lower right")


@_svg
def calibration(axes: Axes, bins: pd.DataFrame) -> None:
    axes.plot([0, 1], [0, 1], **_REFERENCE)
    for name, rows, colour in _curves(bins):
        axes.vlines(rows["predicted"], rows["low"], rows["high"], color=colour, linewidth=0.8, alpha=0.35)
        axes.plot(rows["predicted"], rows["observed"], "o-", ms=3, color=colour, label=_short(name), gid="named")
    axes.set(xlabel="Predicted probability", ylabel="Observed share", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(axes, "upper left")


@_svg
def decision(axes: Axes, curves: pd.DataFrame) -> None:
    axes.axhline(0, **_REFERENCE)
    for name, rows, colour in _curves(curves):
        axes.plot(rows["threshold"], rows["treat_all"], ":", color=colour, linewidth=1)
        axes.plot(rows["threshold"], rows["net_benefit"], color=colour, label=_short(name), gid="named")
    top = max(curves["net_benefit"].max(), 0.02)
    axes.set(xlabel="Threshold probability", ylabel="Net benefit", xlim=(0, 1), ylim=(-0.15 * top, 1.4 * top))
    _legend(axes, "upper right")


@_svg
def confusion(axes: Axes, counts: np.ndarray, classes: Sequence[str]) -> None:
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    places = np.arange(len(classes))
    axes.pcolormesh(places, places, shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, size=min(9, 54 / len(classes)))
    names = [_short(name, 16) for name in classes]
    axes.set_xticks(places, names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(places, names)
    axes.set(xlabel="Call", ylabel="Label", ylim=(len(classes) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


@_svg
def kaplan_meier(axes: Axes, curves: pd.DataFrame, time_label: str | None) -> None:
    label = f"Time ({_short(time_label)})" if time_label else "Time (in the unit of the table)"
    axes.set(ylabel="Share without an event", xlabel=label, xlim=(0, curves["time"].max() or 1), ylim=(0, 1.02))
    ticks = [tick for tick in axes.get_xticks() if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks)
    axes.annotate("At risk", (0, 0), (-14, -42), "axes fraction", "offset points", ha="right", size=8)
    for line, (name, rows, colour) in enumerate(_curves(curves, "risk_group")):
        shown = rows.iloc[np.unique(np.linspace(0, len(rows) - 1, 1000).astype(int))]
        axes.step(
            np.r_[0, shown["time"]], np.r_[1, shown["survival"]], where="post", color=colour, label=name, gid="named"
        )
        axes.fill_between(shown["time"], shown["low"], shown["high"], step="post", color=colour, alpha=0.15, lw=0)
        censored = shown[(-rows["at_risk"].diff(-1).fillna(rows["at_risk"]) + rows["events"])[shown.index] < 0]
        axes.plot(censored["time"], censored["survival"], "|", color=colour, ms=4, mew=0.7)
        at_risk = np.r_[rows["at_risk"], 0][np.searchsorted(rows["time"], ticks)]
        for tick, count in zip(ticks, at_risk, strict=True):
            place = (tick, 0), (0, -42 - 11 * line), ("data", "axes fraction"), "offset points"
            axes.annotate(f"{count:,}", *place, ha="center", size=8, color=colour, annotation_clip=False)
    _legend(axes, "upper right")


@_svg
def horizon(axes: Axes, groups: pd.DataFrame) -> None:
    """Draw observed against predicted shares, or against the number of the risk group."""
    places = groups["predicted"].fillna(groups["risk_group"])
    axes.vlines(places, groups["low"], groups["high"], color=_COLOURS[0], linewidth=0.8)
    axes.plot(places, groups["observed"], "o-", ms=3, color=_COLOURS[0])
    axes.set(ylabel="Observed share with an event", ylim=(-0.02, 1.02))
    if groups["predicted"].isna().all():
        axes.set(xlabel="Risk group, from the lowest", xticks=places)
    else:
        axes.plot([0, 1], [0, 1], **_REFERENCE)
        axes.set(xlabel="Predicted share", xlim=(-0.02, 1.02))


@_svg
def flow(axes: Axes, steps: Sequence[tuple[str, str]]) -> None:
    """Draw a box for each step and, beside the arrow to it, one for what was left out on the way."""
    axes.figure.set_size_inches(_TWO_COLUMNS, 0.75 * len(steps))  # type: ignore[union-attr]
    axes.set(xlim=(0, 1), ylim=(len(steps) - 0.6, -0.4))
    axes.set_axis_off()
    box, arrow = {"boxstyle": "round,pad=0.5", "facecolor": "white"}, {"arrowstyle": "->", "color": "#555555"}
    for place, (kept, left_out) in enumerate(steps):
        axes.text(0.27, place, kept, ha="center", va="center", bbox=box | {"edgecolor": _COLOURS[0]})
        if place:
            axes.annotate("", (0.27, place - 0.28), (0.27, place - 0.72), arrowprops=arrow)
        if left_out:
            axes.annotate("", (0.57, place - 0.5), (0.27, place - 0.5), arrowprops=arrow)
            axes.text(0.585, place - 0.5, left_out, va="center", bbox=box | {"edgecolor": "#888888"})


@_svg
def readers(axes: Axes, points: pd.DataFrame, curve: pd.DataFrame | None) -> None:
    """Draw each reader's sensitivity and specificity in both conditions, with the model's own and its `curve`."""
    axes.plot([0, 1], [0, 1], **_REFERENCE)
    if curve is not None:
        axes.plot(
            1 - curve["specificity"], curve["sensitivity"], color="black", lw=1, label="model's curve", gid="named"
        )
    for _, own in points[points["condition"] != "model"].groupby("reader"):
        axes.plot(1 - own["specificity"], own["sensitivity"], color="#bbbbbb", linewidth=0.7)
    styles = {"unassisted": ("o", _COLOURS[1]), "assisted": ("^", _COLOURS[0]), "model": ("s", "black")}
    for name, (marker, colour) in styles.items():
        if len(own := points[points["condition"] == name]):
            axes.plot(1 - own["specificity"], own["sensitivity"], marker, ms=4, color=colour, label=name, gid="named")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    _legend(axes, "lower right")


def _dots(axes: Axes, x: pd.Series, y: pd.Series) -> None:
    """Draw at most `_MAX_DOTS` of the points, evenly chosen."""
    step = len(x) // _MAX_DOTS + 1
    axes.plot(x[::step], y[::step], "o", ms=3, mew=0, color=_COLOURS[0], alpha=0.6)


@_svg
def scatter(axes: Axes, rows: pd.DataFrame) -> None:
    _dots(axes, rows["label"], rows["prediction"])
    ends = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot(ends, ends, **_REFERENCE)
    axes.set(xlabel="Label", ylabel="Prediction", xlim=ends, ylim=ends)


@_svg
def bland_altman(axes: Axes, rows: pd.DataFrame) -> None:
    _dots(axes, rows["mean"], rows["difference"])
    axes.axhline(rows["bias"].iloc[0], color=_COLOURS[1], linewidth=1)
    for limit in rows[["limit_low", "limit_high"]].iloc[0].dropna():
        axes.axhline(limit, **_REFERENCE)
    axes.set(xlabel="Mean of label and prediction", ylabel="Prediction − label")


@_svg
def forest(
    axes: Axes, names: Sequence[str], ends: np.ndarray, label: str, null: float | None, log: bool = False
) -> None:
    """Draw a forest plot. `ends` [rows, 3] holds each estimate, low and high."""
    names, ends = names[:MAX_FOREST_ROWS], ends[:MAX_FOREST_ROWS].astype(float)
    places = np.arange(len(names))
    axes.figure.set_size_inches(_TWO_COLUMNS, 0.9 + 0.24 * len(names))  # type: ignore[union-attr]
    if null is not None:
        axes.axvline(null, **_REFERENCE)
    if log:
        ends = ends.clip(1e-3, 1e3)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter())
    axes.hlines(places, ends[:, 1], ends[:, 2], color=_COLOURS[0])
    axes.plot(ends[:, 0], places, "s", ms=4, color=_COLOURS[0])
    axes.set_yticks(places, [_short(name, 48) for name in names])
    axes.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)


@_svg
def paired(axes: Axes, values: np.ndarray, sides: Sequence[str], label: str) -> None:
    """A line for each row of `values` [rows, 2]."""
    axes.plot([0, 1], values.T, "o-", ms=3.5, linewidth=1, color=_COLOURS[0], alpha=0.7)
    axes.set_xticks([0, 1], sides)
    axes.set(ylabel=label, xlim=(-0.3, 1.3))


@_svg
def bars(axes: Axes, names: Sequence[str], ends: np.ndarray, label: str) -> None:
    places = np.arange(len(names))
    axes.barh(places, ends[:, 0], color=_COLOURS[5])
    axes.hlines(places, ends[:, 1], ends[:, 2], color="black", linewidth=1)
    axes.set_yticks(places, names)
    axes.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))


@_svg
def grid(axes: Axes, cells: pd.DataFrame) -> None:
    """A shaded table. Its darkest and lightest are at least 0.1 apart, so that noise does not look like a finding."""
    values = cells.to_numpy(float)
    top = np.nanmax(values, initial=0)
    bottom = min(np.nanmin(values, initial=1), top - 0.1)
    axes.figure.set_size_inches(_ONE_COLUMN if values.shape[1] <= 2 else _TWO_COLUMNS, 1.2 + 0.3 * len(values))  # type: ignore[union-attr]
    across, down = (np.arange(count + 1) - 0.5 for count in values.shape[::-1])
    axes.pcolormesh(across, down, values, cmap="Blues", vmin=bottom, vmax=top, edgecolors="white")
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if value > bottom + 0.55 * (top - bottom) else "black"
        axes.text(column, row, f"{value:.3f}".replace("nan", "–"), ha="center", va="center", color=colour)
    names = [_short(name.removeprefix("timm-"), 22) for name in cells.columns]
    axes.set_xticks(range(len(names)), names, rotation=25, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(cells)), cells.index)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(len(cells) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
