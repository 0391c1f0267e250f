"""Tell tissue from glass, pen and dark edges in an overview, by colour and texture.

Haematoxylin, eosin and DAB all absorb green more than they do red or blue, while glass, shadows and black pen are
grey. No threshold depends on how much tissue there is, so a blank slide stays blank.
"""

import math

import numpy as np
from scipy import ndimage

from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import TissueSettings
from pulmo_ray.slides.overview import Overview

# In grey levels: a tint this strong is stain, and one this faint is stain if it has the grain of tissue.
_STRONG_TINT, _FAINT_TINT = 24, 5
_DENSITY = (-np.log((np.arange(256) + 1) / 256)).astype(np.float32)
_CROSS = ndimage.generate_binary_structure(2, 1)


def find_tissue(overview: Overview, settings: TissueSettings) -> tuple[np.ndarray, np.ndarray]:
    """Masks [h, w] of tissue and of ink."""
    red, green, blue = (overview.pixels[..., channel].astype(np.int16) for channel in range(3))
    brightest = np.maximum(np.maximum(red, green), blue)
    _require_brightfield(np.minimum(np.minimum(red, green), blue)[~overview.damaged], brightest[~overview.damaged])
    ink = np.zeros(green.shape, bool) if settings.keep_ink else _find_ink(red, green, blue, brightest)

    grainy = _grain(green) > 0.6
    glass = overview.pixels[::3, ::3][(~grainy & (green > 190) & (green < 255))[::3, ::3]]
    # Take off the glass's own tint, but never so much that evenly stained tissue could pass for glass.
    cast = np.clip(np.median(glass.astype(np.int16) - glass[:, 1:2], axis=0), -8, 8) if len(glass) else np.zeros(3)
    tint = np.maximum(red - int(cast[0]), blue - int(cast[2])) - green
    # Stain tints about as much as it darkens. Shadows and the coverslip's edge darken far more.
    darkness = (int(np.quantile(glass[:, 1], 0.75)) if len(glass) else 245) - green
    faint = (tint >= _FAINT_TINT) & (3 * tint >= darkness) & grainy
    stained = ((tint >= _STRONG_TINT) | faint) & (brightest >= 50) & ~ink

    # JPEG smears colour onto the glass beside tissue, but not darkness.
    halo = green > np.minimum(ndimage.minimum_filter(green, 3) + 30, 255).clip(min=225)
    tissue = ndimage.minimum_filter(ndimage.maximum_filter(stained & ~halo, 3), 3)
    tissue |= _regions(~tissue, max_pixels=math.pi / 4 * (settings.max_hole_um / overview.mpp) ** 2, enclosed=True)
    tissue &= ~ink & ~_regions(tissue, max_pixels=(64 / overview.mpp) ** 2)
    # What could not be decoded counts as tissue, so that its tiles are tried, and reported when they fail.
    return tissue | overview.damaged, ink


def _require_brightfield(darkest: np.ndarray, brightest: np.ndarray) -> None:
    if not darkest.size:
        raise SlideError("damaged: no part of the image can be decoded")
    if np.median(brightest) < 60 and np.mean(darkest > 180) < 0.002 and np.mean(darkest > 100) < 0.05:
        raise SlideError("not brightfield: the background is black, as in fluorescence")


def _grain(green: np.ndarray) -> np.ndarray:
    """Local roughness in grey levels. Medians along rows and columns follow a clean edge, so an edge has none."""

    def median(image: np.ndarray, axis: int) -> np.ndarray:
        padded = np.pad(image.swapaxes(0, axis), ((1, 1), (0, 0)), mode="edge")
        before, here, after = padded[:-2], padded[1:-1], padded[2:]
        return np.clip(here, np.minimum(before, after), np.maximum(before, after)).swapaxes(0, axis)

    roughness = np.minimum(np.abs(green - median(median(green, 0), 1)), 4)
    return ndimage.uniform_filter(roughness.astype(np.float32), 5)


def _find_ink(red: np.ndarray, green: np.ndarray, blue: np.ndarray, brightest: np.ndarray) -> np.ndarray:
    """Grow patches of colour that no stain has into the fainter ink around them.

    Pale haematoxylin has the colour of thin blue ink, so colour alone would lose tumour.
    """
    bluer = _DENSITY[red] - _DENSITY[green]
    # For blue or green, red and black pens: what is surely ink, what may be, and how many pixels it may grow.
    marks = [
        ((bluer > 0.3) & (green - red >= 12) & (blue < 235), (bluer > 0.02) | (brightest < 110), 12),
        ((red > 130) & (green < 50) & (blue < 75) & (red - green > 120), (green < 80) & (red - blue > 90), 32),
        ((brightest < 60) & (brightest - green < 16), (brightest < 130) & (brightest - green < 25), 12),
    ]
    ink = np.zeros(green.shape, bool)
    for sure, likely, reach in marks:
        if sure.any() and (seeds := ndimage.binary_opening(sure, _CROSS)).any():
            ink |= ndimage.binary_dilation(seeds, iterations=reach, mask=likely | sure)
    return ndimage.maximum_filter(ink, 3) if ink.any() else ink


def _regions(mask: np.ndarray, max_pixels: float, enclosed: bool = False) -> np.ndarray:
    """The connected parts of `mask` up to a size; if `enclosed`, only those clear of the image's edge."""
    labels, _ = ndimage.label(mask)
    small = np.bincount(labels.ravel()) <= max_pixels
    small[0] = False
    if enclosed:
        small[labels[[0, -1]]] = small[labels[:, [0, -1]]] = False
    return small[labels]
