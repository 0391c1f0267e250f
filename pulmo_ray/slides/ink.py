"""Find pen marks in an overview.

No colour is ink by itself: trichrome is blue, blood is red and melanin is nearly black. What tells ink from stain is
that stain follows the tissue, so that more of it is also rougher, while ink adds darkness and no texture. So each
region whose colour the slide's usual tissue does not explain is judged by its grain (roughness over density), by its
shape, and by how usual its hue is for a stain.
"""

import numpy as np
from scipy import ndimage

from pulmo_ray.slides.absorbance import UNIT, WINDOW, Absorbance
from pulmo_ray.slides.filters import box_sum, dilate, erode

_NONE, _STAIN, _DENSE_STAIN, _GREEN_OR_BLUE, _RED_TO_YELLOW, _BLACK = range(6)
# By hue, the most grain that ink has, as a share of the usual tissue's: for a stroke, for a blot, and for a piece
# that adjoins sure ink, as where a stroke runs from glass onto tissue.
_GRAIN_OF_A_STROKE = np.array([0, 0.25, 0.45, 0.85, 0.6, 0.6])
_GRAIN_OF_A_BLOT = np.array([0, 0.12, 0.18, 0.4, 0.22, 0.3])
_GRAIN_BESIDE_INK = np.array([0, 0.55, 0.75, 1.3, 0.85, 0.85])
_GRAIN_ON_GLASS = 0.01
# In a coarse or blurred picture tissue loses its grain, and a stroke does not. So the tissue's counts as at least this.
_LEAST_REFERENCE = 0.06
# How much more than the usual tissue a pixel must absorb: to be ink's rim, ink, or denser than most stain gets.
_FAINT, _CLEAR, _DENSE = 0.1, 0.25, 0.8
_LEAST_BLOT_UM, _LEAST_STROKE_UM, _WIDEST_STROKE_UM = 150, 400, 3000
_MOST_PENS = 50
_AROUND = np.ones((3, 3), bool)


def _hues(colours: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Sort absorbances [n, 3] by hue. Haematoxylin, eosin, DAB and the slide's usual colour count as stains."""
    red, green, blue = colours.T
    more_red, more_green, more_blue = (colours - usual).T
    hue = np.full(len(colours), _BLACK, np.uint8)
    hue[red < 0.45 * np.maximum(green, blue)] = _RED_TO_YELLOW
    hue[red > 1.1 * green] = _GREEN_OR_BLUE
    is_violet = (green >= 0.9 * red) & (blue < 0.55 * green)
    is_brown = (blue > green) & (green > 1.15 * red) & (red > 0.25 * blue)
    hue[is_violet | is_brown] = _STAIN
    # Over tissue, a pen's own colour shows only in what it adds.
    hue[(more_blue > np.maximum(0.45 * more_green, 0.3)) & (more_red < 0.25 * more_blue)] = _RED_TO_YELLOW
    is_usual = (colours @ usual) ** 2 > 0.985 * (colours**2).sum(axis=1) * (usual @ usual)
    hue[is_usual & (colours.sum(axis=1) < 2.5 * usual.sum())] = _STAIN
    hue[(hue == _STAIN) & (np.maximum(np.maximum(more_red, more_green), more_blue) > _DENSE)] = _DENSE_STAIN
    return hue


def _is_like(colours: np.ndarray, pen: np.ndarray) -> np.ndarray:
    """Which colours [n, 3] have a pen's hue, and at least two thirds of its strength."""
    along = colours @ pen
    return (along**2 > 0.985 * (colours**2).sum(axis=1) * (pen @ pen)) & (along > 2 / 3 * (pen @ pen))


def _length_and_width(region: np.ndarray) -> tuple[float, float]:
    """Measure a region in pixels, as if it were a ribbon, once the gaps in it are closed."""
    closed = erode(dilate(np.pad(region, 4), 2), 2)
    depth = ndimage.distance_transform_cdt(closed, "taxicab")
    # Across a ribbon the depth rises evenly to half the width. A core is a pixel narrower on each side.
    width = 2 * np.quantile(depth[closed], 0.95)
    return closed.sum() / width, width + 2


def _judge_regions(image: Absorbance, hues: np.ndarray, mpp: float) -> np.ndarray | None:
    """Select the regions of one hue that are ink, or return None if there is none."""
    cores = (hues > 0) & (erode(hues) == dilate(hues))
    labels, count = ndimage.label(cores, _AROUND)
    where = np.flatnonzero(cores)
    owner = labels.ravel()[where]
    area = np.maximum(np.bincount(owner, minlength=count + 1), 1)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner, values.ravel()[where], count + 1) / area

    hue = mean(hues).round().astype(int)
    grain = np.exp(np.bincount(owner, image.log_grain(where), count + 1) / area)
    reference = max(image.usual.grain, _LEAST_REFERENCE)
    share = grain / np.where(hue > _DENSE_STAIN, reference, image.usual.grain)
    is_large = area * mpp**2 >= _LEAST_BLOT_UM**2
    if not (is_large & (share < _GRAIN_OF_A_STROKE[hue])).any():
        return None

    colours = np.column_stack([mean(channel) for channel in (image.red, image.green, image.blue)]) / UNIT
    red, green, blue = colours.T
    is_shadow = (np.ptp(colours, axis=1) < 0.1) & (green < 0.6)
    # Colloid, cartilage and oedema are as even as ink. They are pink or violet, not dense, and no strokes.
    may_be_even_tissue = (green > red) & (blue < 0.8 * green) & (green < 1.3)
    is_large &= ~is_shadow
    is_ink = is_large & (share < _GRAIN_OF_A_BLOT[hue]) & ~may_be_even_tissue
    may_adjoin = (grain < _GRAIN_BESIDE_INK[hue] * reference) & ~is_shadow

    boxes, widths = ndimage.find_objects(labels), np.zeros(count + 1)
    for label in np.flatnonzero(is_large & may_adjoin):
        length, widths[label] = np.multiply(_length_and_width(labels[boxes[label - 1]] == label), mpp)
        is_stroke = length >= max(2.5 * widths[label], _LEAST_STROKE_UM) and widths[label] <= _WIDEST_STROKE_UM
        is_ink[label] |= is_stroke and share[label] < _GRAIN_OF_A_STROKE[hue[label]]
    if not is_ink.any():
        return None

    # A pen that is known from one mark is known again in another.
    for pen in colours[is_ink][np.argsort(-area[is_ink])[:_MOST_PENS]]:
        is_ink |= may_adjoin & is_large & (hue != _STAIN) & _is_like(colours, pen)
    # What has a stain's hue goes on from a stroke only if it is about as narrow.
    may_adjoin &= (hue != _STAIN) | (widths <= max(widths[is_ink].max(), _LEAST_STROKE_UM))
    ink = np.zeros_like(cores)
    ink.ravel()[where] = is_ink[owner]
    for _ in range(3):
        is_ink |= may_adjoin & (mean(dilate(ink, 3)) > 0)
        ink.ravel()[where] = is_ink[owner]
    return dilate(ink)


def _is_even(image: Absorbance) -> np.ndarray:
    """Where there is colour and next to no grain, as with ink on bare glass."""
    is_even = image.texture < image.density // round(1 / (WINDOW * _GRAIN_ON_GLASS))
    return dilate(erode(is_even & (image.colourfulness > 0.15 * UNIT)), 3) & image.solid


def find_ink(image: Absorbance, mpp: float) -> np.ndarray:
    """Return the mask [h, w] of pen marks. `mpp` is the overview's µm per pixel."""
    usual = image.usual.colour
    channels = (image.red, image.green, image.blue)
    excess = np.maximum.reduce([own - round(1.2 * UNIT * level) for own, level in zip(channels, usual, strict=True)])
    where = np.flatnonzero((excess > _FAINT * UNIT) & ~image.fill)
    hues = np.zeros(excess.shape, np.uint8)
    # Averaged with their neighbours, so that the tissue under a stroke does not break it up.
    colours = np.stack([box_sum(channel, 1).ravel()[where] for channel in channels]).astype(np.float32) / (9 * UNIT)
    hues.ravel()[where] = _hues(colours.T, usual.astype(np.float32))
    candidates = hues * (excess > _CLEAR * UNIT)
    candidates[(candidates == _NONE) & _is_even(image)] = _STAIN
    if (ink := _judge_regions(image, candidates, mpp)) is None:
        return np.zeros(excess.shape, bool)
    # Follow a mark into its rim and its thin tail, where those have a pen's hue.
    is_pen_hue = (hues == _GREEN_OR_BLUE) | ((hues > _STAIN) & (excess > 2 * _CLEAR * UNIT))
    tail = (box_sum(is_pen_hue.view(np.uint8), 1) >= 5) | ((hues > _STAIN) & ~image.textured(0.01))
    for _ in range(8):
        ink |= dilate(ink) & tail
    return dilate(ink) & ~image.fill
