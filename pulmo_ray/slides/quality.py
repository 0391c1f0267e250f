"""Measures by which a bad slide stands out from its cohort: its focus, and the colour of its tissue."""

import numpy as np
from PIL import Image

from pulmo_ray.slides.grid import TileGrid
from pulmo_ray.slides.slide import DamagedPixels, Slide

_TILES, _FIELD_UM, _FINE_UM, _COARSER = 12, 128, 1, 4
# In grey levels: the detail that JPEG and rounding leave in a picture that has none.
_NOISE = 1.0
_SAMPLED_PIXELS = 10_000


def _detail(image: Image.Image) -> float:
    """The root mean square of the Laplacian."""
    grey = np.asarray(image)
    return float((grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:] - 4 * grey[1:-1, 1:-1]).std())


def measure_focus(slide: Slide, mpp: float, grid: TileGrid) -> float | None:
    """Return the detail at 1 µm over that at 4 µm, as the median of a dozen tiles from all over the tissue.

    A ratio depends little on the strength of the stain. Sharp scans have 0.25 or more.
    """
    full = np.flatnonzero(grid.tissue >= min(grid.tissue.max(initial=0), 0.9))
    index = slide.coarsest_level(_FINE_UM / mpp)
    level = slide.levels[index]
    side = min(round(_FIELD_UM / mpp / level.downsample), level.width, level.height)
    ratios = []
    for row in full[np.unique(np.linspace(0, len(full) - 1, min(_TILES, len(full))).astype(int))]:
        x = min(int(grid.x[row] / level.downsample), level.width - side)
        y = min(int(grid.y[row] / level.downsample), level.height - side)
        try:
            grey = Image.fromarray(slide.read(index, x, y, side, side)).convert("F")
        except DamagedPixels:
            continue
        fine = grey.resize((_FIELD_UM // _FINE_UM,) * 2, Image.Resampling.BILINEAR)
        ratios.append(max(_detail(fine) - _NOISE, 0) / (_detail(fine.reduce(_COARSER)) + 3 * _NOISE))
    return float(np.median(ratios)) if ratios else None


def measure_colour(pixels: np.ndarray, tissue: np.ndarray) -> dict[str, float | str]:
    """Describe the tissue's colour: as a hex code, by its mean absorbance, and by red's and blue's shares of that."""
    where = np.flatnonzero(tissue)
    if not len(where):
        return {}
    colours = pixels.reshape(-1, 3)[where[:: len(where) // _SAMPLED_PIXELS + 1]]
    absorbance = np.log(256 / (colours + 1.0))
    # Air spaces count as tissue, and say nothing of the stain.
    stained = absorbance.sum(axis=1) >= np.quantile(absorbance.sum(axis=1), 0.25)
    mean = absorbance[stained].mean(axis=0) + 1e-6
    return {
        "colour": "#" + bytes(colours[stained].mean(axis=0).round().astype(np.uint8)).hex(),
        "stain_strength": mean.mean(),
        "red_absorbed": mean[0] / mean.sum(),
        "blue_absorbed": mean[2] / mean.sum(),
    }
