"""Tell tissue from glass in an overview, in any brightfield stain.

Tissue absorbs more light than the slide's own glass, and is rough in every direction. Shadows, air under the
coverslip and the steps between a scanner's stripes absorb too, but evenly. No threshold depends on a hue, or on how
much tissue there is, so a blank slide stays blank.
"""

import math

import numpy as np
from scipy import ndimage

from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import TissueSettings
from pulmo_ray.slides.absorbance import UNIT, Absorbance, measure_absorbance, sample_of
from pulmo_ray.slides.filters import dilate, erode, small_regions
from pulmo_ray.slides.ink import find_ink
from pulmo_ray.slides.overview import Overview

_LEAST_ABSORBANCE, _LEAST_TINT, _LEAST_ROUGHNESS = 0.035, 0.018, 0.005
_USUAL_ABSORBANCE = 0.35
_LEAST_PIECE_UM, _WIDEST_DIRT_UM = 64, 180


def find_tissue(overview: Overview, settings: TissueSettings) -> tuple[np.ndarray, np.ndarray]:
    """Return masks [h, w] of tissue and of ink."""
    _require_brightfield(overview)
    image = measure_absorbance(overview.pixels)
    ink = np.zeros(overview.damaged.shape, bool) if settings.keep_ink else find_ink(image, overview.mpp)
    excluded = ink | image.fill

    tissue = erode(dilate(_stained(image) & ~excluded))
    if ink.any():  # What is left of a stroke's rim is thin.
        tissue &= ~dilate(ink, 3) | dilate(erode(tissue & ~ink))
    largest_hole = math.pi / 4 * (settings.max_hole_um / overview.mpp) ** 2
    tissue |= small_regions(~tissue, largest_hole, enclosed=True)
    tissue &= ~excluded
    tissue = _without_dirt(tissue, image, overview.mpp)
    # What could not be decoded counts as tissue, so that its tiles are tried, and reported when they fail.
    return tissue | overview.damaged, ink


def _stained(image: Absorbance) -> np.ndarray:
    # Dirt and the coverslip's edge are grey, so what is grey must be rougher. What is vivid may be even.
    # The thresholds fall with the strength of the slide's stain, by up to a half.
    strength = np.clip(image.usual.colour.max() / _USUAL_ABSORBANCE, 0.5, 1) if image.usual.colour.any() else 1
    roughness = strength * _LEAST_ROUGHNESS
    is_rough = image.textured(3 * roughness) | (image.textured(roughness) & (5 * image.colourfulness > image.most))
    is_vivid = image.colourfulness > 0.15 * UNIT
    is_plain = (image.most > strength * _LEAST_ABSORBANCE * UNIT) & (is_rough | is_vivid)
    # Fat and faded tissue are fainter than that, but have the tint of the slide's other tissue.
    tint = _tint(image)
    is_faint = (tint > strength * _LEAST_TINT * UNIT) & (2 * tint > image.density) & image.textured(roughness / 2)
    # JPEG and resampling smear a little of the tissue onto the glass beside it.
    is_halo = 8 * image.density < dilate(image.density)
    return (is_plain | is_faint) & ~is_halo


def _tint(image: Absorbance) -> np.ndarray:
    """How much more a pixel absorbs in the channel that the usual tissue absorbs most, than in its least."""
    channels, order = (image.red, image.green, image.blue), np.argsort(image.usual.colour)
    if np.ptp(image.usual.colour) < 0.02:
        return np.zeros_like(image.red)
    return channels[order[2]] - channels[order[0]]


def _without_dirt(tissue: np.ndarray, image: Absorbance, mpp: float) -> np.ndarray:
    """Drop the pieces that are tiny, and those that are both narrow and grey."""
    labels, count = ndimage.label(tissue)
    owner = labels[tissue]

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner, values[tissue], count + 1)

    area = np.bincount(owner, minlength=count + 1)
    is_large = area > (_LEAST_PIECE_UM / mpp) ** 2
    outline = np.bincount(labels[tissue & ~erode(tissue)], minlength=count + 1)
    is_wide = 2 * area * mpp > _WIDEST_DIRT_UM * outline  # A ribbon's outline is twice its length.
    is_coloured = 3 * total(image.colourfulness) > total(image.most)
    return (is_large & (is_wide | is_coloured))[labels]


def _require_brightfield(overview: Overview) -> None:
    if overview.damaged.all():
        raise SlideError("damaged: no part of the image can be decoded")
    sample = np.ascontiguousarray(sample_of(overview.pixels)[~sample_of(overview.damaged)].T)
    darkest, brightest = sample.min(axis=0), sample.max(axis=0)
    if darkest.size and np.median(brightest) < 60 and np.mean(darkest > 180) < 0.002 and np.mean(darkest > 100) < 0.05:
        raise SlideError("not brightfield: the background is black, as in fluorescence")
