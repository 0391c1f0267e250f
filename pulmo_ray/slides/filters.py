"""Small image filters as sums and maxima of shifted arrays, which are several times as fast as SciPy's."""

import numpy as np
from scipy import ndimage


def _over_square(image: np.ndarray, radius: int, combine: np.ufunc) -> np.ndarray:
    for axis in (0, 1):
        padded = np.pad(image, [(radius, radius) if side == axis else (0, 0) for side in (0, 1)], mode="edge")
        lines = padded.swapaxes(0, axis)
        length = len(lines) - 2 * radius
        total = combine(lines[:length], lines[1 : length + 1])
        for shift in range(2, 2 * radius + 1):
            combine(total, lines[shift : length + shift], out=total)
        image = total.swapaxes(0, axis)
    return image


def box_sum(image: np.ndarray, radius: int) -> np.ndarray:
    """Sum the square around each pixel, in the image's own type."""
    return _over_square(image, radius, np.add)


def dilate(image: np.ndarray, radius: int = 1) -> np.ndarray:
    return _over_square(image, radius, np.maximum)


def erode(image: np.ndarray, radius: int = 1) -> np.ndarray:
    return _over_square(image, radius, np.minimum)


def small_regions(mask: np.ndarray, max_pixels: float, enclosed: bool = False) -> np.ndarray:
    """Select the connected parts of `mask` up to a size; if `enclosed`, only those clear of the image's edge."""
    labels, _ = ndimage.label(mask)
    small = np.bincount(labels.ravel()) <= max_pixels
    small[0] = False
    if enclosed:
        small[labels[[0, -1]]] = small[labels[:, [0, -1]]] = False
    return small[labels]
