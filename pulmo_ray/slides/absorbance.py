"""How much light each pixel of an overview absorbs, against the slide's own glass, and how rough that is.

By Beer and Lambert's law, absorbances add: more stain scales a pixel's, and ink on top adds its own.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pulmo_ray.slides.filters import box_sum, dilate, erode

# Absorbance is held in whole numbers, of which this many make 1: a fall in light to 37%.
UNIT = 256
# Stray light in the scanner. It also keeps the rounding of dark pixels from passing for texture.
_FLARE = 8
_WINDOW_RADIUS, WINDOW = 2, 25
_MOST_ROUGHNESS = 0.4
_SAMPLE = 4000
_USUAL_GLASS = (242, 242, 242)
_LEAST_GRAIN, _USUAL_GRAIN = 0.02, 0.07


@dataclass(frozen=True)
class UsualTissue:
    """The absorbance [3] of a slide's usual tissue, and its grain: roughness over density."""

    colour: np.ndarray
    grain: float


@dataclass(frozen=True)
class Absorbance:
    """An overview's measures. Arrays are int16 [h, w], in `UNIT`s.

    Attributes:
        red, green, blue: The absorbance of each channel.
        density: Their mean.
        roughness: How far the density departs from its neighbours', in the direction in which it does so least.
            An edge, a line or a stroke is smooth along itself, and tissue is rough in every direction.
        texture: The sum of the roughness over the 25 pixels around.
        fill: Where a scanner or converter has put pure black in place of an image.
        glass: The colour of the glass, in grey levels.
        glass_texture: The texture of the glass, which is the image's noise.
    """

    red: np.ndarray
    green: np.ndarray
    blue: np.ndarray
    density: np.ndarray
    roughness: np.ndarray
    texture: np.ndarray
    fill: np.ndarray
    glass: tuple[int, int, int]
    glass_texture: float

    @cached_property
    def most(self) -> np.ndarray:
        """The absorbance of the channel that absorbs most."""
        return np.maximum(np.maximum(self.red, self.green), self.blue)

    @cached_property
    def colourfulness(self) -> np.ndarray:
        """How far the channels' absorbances are apart. It is 0 for grey."""
        return self.most - np.minimum(np.minimum(self.red, self.green), self.blue)

    @cached_property
    def solid(self) -> np.ndarray:
        """Where a pixel and all of its neighbours are clearly darker than glass."""
        return (erode(self.density) > 0.05 * UNIT) & ~self.fill

    @cached_property
    def usual(self) -> UsualTissue:
        """Take the median colour of the grainier part of what is stained, in which there is little ink."""
        where = np.flatnonzero(self.solid)
        where = where[:: len(where) // _SAMPLE + 1]
        local_grain = self.texture.ravel()[where] / WINDOW / self.density.ravel()[where]
        is_grainy = local_grain > _LEAST_GRAIN
        if is_grainy.sum() < max(0.1 * len(where), 50):
            return UsualTissue(np.zeros(3), _USUAL_GRAIN)
        where, local_grain = where[is_grainy], local_grain[is_grainy]
        colour = np.median(self.colours(where[local_grain >= np.quantile(local_grain, 0.3)]), axis=0)
        return UsualTissue(colour, float(np.exp(self.log_grain(where).mean())))

    def log_grain(self, where: np.ndarray) -> np.ndarray:
        """The logarithm of some pixels' grain. A mean of logarithms is swayed little by the few pixels at an edge."""
        return np.log(self.roughness.ravel()[where] / np.maximum(self.density.ravel()[where], 1) + 0.005)

    def textured(self, least: float) -> np.ndarray:
        """Select the pixels around which the mean roughness is at least `least`, and well above the noise."""
        return self.texture >= max(least * UNIT * WINDOW, 2 * self.glass_texture)

    def colours(self, where: np.ndarray) -> np.ndarray:
        """Return the absorbance [n, 3] of some pixels, by their flat indices, as plain numbers."""
        return np.stack([channel.ravel()[where] for channel in (self.red, self.green, self.blue)], axis=1) / UNIT


def _absorbed(level: np.ndarray | int) -> np.ndarray:
    return np.round(UNIT * np.log((255 + _FLARE) / (np.asarray(level, float) + _FLARE))).astype(np.int16)


def _roughness(total: np.ndarray) -> np.ndarray:
    """From the sum of the three channels, take the least second difference along rows, columns and diagonals."""
    padded, twice = np.pad(total, 1, mode="reflect" if min(total.shape) > 1 else "edge"), 2 * total
    least = np.full(total.shape, round(3 * UNIT * _MOST_ROUGHNESS), np.int16)
    for before, after in [
        (padded[1:-1, :-2], padded[1:-1, 2:]),
        (padded[:-2, 1:-1], padded[2:, 1:-1]),
        (padded[:-2, :-2], padded[2:, 2:]),
        (padded[:-2, 2:], padded[2:, :-2]),
    ]:
        np.minimum(least, np.abs(before + after - twice), out=least)
    return least


def sample_of(image: np.ndarray) -> np.ndarray:
    """Take a few thousand pixels, evenly spread, as rows."""
    step = max(int(np.sqrt(image.shape[0] * image.shape[1] / _SAMPLE)), 1)
    return image[::step, ::step].reshape(-1, *image.shape[2:])


def _find_glass(pixels: np.ndarray, texture: np.ndarray) -> tuple[tuple[int, int, int], float]:
    """Return the glass's colour and texture: those of the commonest bright, even and nearly grey pixels."""
    colours, rough = sample_of(pixels).T.astype(int, order="C"), sample_of(texture)
    darkest, brightest = colours.min(axis=0), colours.max(axis=0)
    is_glass = (darkest > 150) & (brightest - darkest < 40) & (rough < 0.008 * UNIT * WINDOW)
    # Pure white is often the fill of parts that were not scanned.
    is_scanned = darkest < 254
    if (is_glass & is_scanned).sum() > 0.15 * min(is_glass.sum(), is_scanned.sum()):
        is_glass &= is_scanned
    if is_glass.sum() < max(0.005 * is_scanned.sum(), 5):
        return _USUAL_GLASS, 0.0
    level = colours.sum(axis=0)[is_glass]
    is_glass[is_glass] = np.abs(level - np.quantile(level, 0.6, method="lower")) <= 9
    red, green, blue = np.median(colours[:, is_glass], axis=1).astype(int).tolist()
    return (red, green, blue), float(np.median(rough[is_glass]))


def _black_fill(pixels: np.ndarray) -> np.ndarray:
    """Even black ink lets some light through. JPEG blurs a fill's edge, so that goes with it."""
    black = (pixels[..., 0] | pixels[..., 1] | pixels[..., 2]) < 4
    return dilate(erode(black, 2), 4) if black.any() else black


def measure_absorbance(pixels: np.ndarray) -> Absorbance:
    table = _absorbed(np.arange(256))
    red, green, blue = (table.take(pixels[..., channel]) for channel in range(3))
    roughness = _roughness(red + green + blue)
    texture = box_sum(roughness, _WINDOW_RADIUS) // 3
    glass, glass_texture = _find_glass(pixels, texture)
    for channel, level in zip((red, green, blue), glass, strict=True):
        channel -= table[level]
    density = (red + green + blue) // 3
    return Absorbance(red, green, blue, density, roughness // 3, texture, _black_fill(pixels), glass, glass_texture)
