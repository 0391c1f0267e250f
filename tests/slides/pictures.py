"""Sections of real tissue on glass, restained and marked by Beer and Lambert's law."""

import io
from functools import cache

import numpy as np
import tifffile
from PIL import Image

GLASS = (243, 243, 243)
TILE = 256


@cache
def mosaic(data, seed=0):
    """Four by four tiles of real lung adenocarcinoma, at 0.5 µm/px."""
    patches = sorted((data / "lung_patches/lung_aca").iterdir())
    image = Image.new("RGB", (4 * TILE, 4 * TILE))
    for index, pick in enumerate(np.random.default_rng(seed).permutation(len(patches))[:16]):
        image.paste(Image.open(patches[pick]).resize((TILE, TILE)), (index % 4 * TILE, index // 4 * TILE))
    return np.asarray(image)


def on_glass(tissue, glass=GLASS):
    """Lay a mosaic two tiles from the left and one from the top."""
    image = Image.new("RGB", (8 * TILE, 6 * TILE), glass)
    image.paste(Image.fromarray(tissue), (2 * TILE, TILE))
    return np.array(image)


def block(columns=range(2, 6), rows=range(1, 5)):
    """The corners of the tiles that `on_glass` fills."""
    return {(column * TILE, row * TILE) for column in columns for row in rows}


def amount_of_stain(pixels, glass=(255, 255, 255)):
    return np.log((np.array(glass) + 1) / (pixels + 1.0)).mean(axis=2)


def dyed(amount, absorbance, glass=GLASS):
    """Draw an amount of stain [h, w], where 1 absorbs `absorbance` of red, green and blue."""
    return (np.array(glass) * np.exp(-np.multiply.outer(amount, absorbance))).clip(0, 255).astype(np.uint8)


def restained(tissue, absorbance, glass=GLASS):
    amount = amount_of_stain(tissue)
    return dyed(amount / amount.mean(), absorbance, glass)


def through_jpeg(pixels):
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=92)
    return np.asarray(Image.open(file))


def tiff_options(mpp=0.5, **changes):
    options = {"tile": (TILE, TILE), "compression": "jpeg", "photometric": "rgb", "metadata": None}
    return {**options, "resolution": (10_000 / mpp,) * 2, "resolutionunit": "centimeter", **changes}


def write_tiff(path, pixels, **changes):
    tifffile.imwrite(path, pixels, **tiff_options(**changes))
    return path
