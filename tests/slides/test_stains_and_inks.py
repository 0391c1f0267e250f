"""The tissue finder on real overviews: as they are, restained, and drawn on."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage

from pulmo_ray.config.slides import TilingOptions
from pulmo_ray.slides.overview import Overview
from pulmo_ray.slides.tissue import find_tissue
from tests.slides.pictures import amount_of_stain, dyed, through_jpeg
from tests.support import masks_of

CLEAN = ["tupac_21-rgb.png", "tupac_498-rgb.png"]
# The mean absorbance of red, green and blue.
STAINS = {
    "haematoxylin": (0.25, 0.18, 0.15),
    "DAB": (0.4, 0.5, 0.55),
    "trichrome": (0.9, 0.5, 0.15),
    "light green": (0.5, 0.15, 0.3),
    "PAS": (0.2, 0.8, 0.3),
    "van Gieson": (0.1, 0.35, 0.8),
    "faded H&E": (0.08, 0.2, 0.12),
}
PIGMENTS = {
    "blood": (0.15, 1.3, 1.0),
    "melanin": (0.9, 1.3, 1.7),
    "carbon": (1.5, 1.5, 1.5),
    "DAB": (0.5, 0.9, 1.2),
    "violet tumour": (0.9, 1.5, 0.4),
}
# The share of red, green and blue that passes.
PENS = {
    "green": (0.25, 0.65, 0.5),
    "blue": (0.2, 0.35, 0.75),
    "navy": (0.15, 0.2, 0.5),
    "red": (0.85, 0.15, 0.2),
    "black": (0.3, 0.28, 0.3),
    "orange": (0.97, 0.6, 0.25),
    "brown": (0.55, 0.35, 0.2),
}


def overview(data, name):
    return np.asarray(Image.open(data / "overviews" / name).convert("RGB"))


def masks(pixels):
    return find_tissue(Overview(pixels, np.zeros(pixels.shape[:2], bool), 16), TilingOptions().tissue)


def deepest_point(tissue):
    return np.unravel_index(ndimage.distance_transform_edt(np.pad(tissue, 1))[1:-1, 1:-1].argmax(), tissue.shape)


def test_two_sections_of_one_lung_have_alike_shares_of_tissue(data):
    paths = [data / f"overviews/birl_Izd2-29-041-w35_{stain}.jpg" for stain in ("HE", "proSPC")]
    (pink, ink), (brown, other_ink) = (masks_of(path, mpp=4) for path in paths)
    assert abs(pink.mean() - brown.mean()) < 0.12 and brown.mean() > 0.6 and not ink.any() and not other_ink.any()


@pytest.mark.parametrize("colour", ["green", "black"])
def test_real_pen_is_dropped_and_the_tissue_beside_it_is_kept(data, colour):
    pixels = overview(data, f"histoqc_pen_{colour}.png")
    pen = overview(data, f"histoqc_pen_{colour}_mask.png")[..., 0] > 127
    red, green, blue = np.moveaxis(pixels.astype(int), 2, 0)
    is_pink = ndimage.binary_opening((red - green > 20) & (blue > green) & (green > 60))
    tissue, ink = masks(pixels)
    assert tissue[pen].mean() < 0.1 < 0.9 < ink[pen].mean()
    assert (is_pink & ~pen & ~tissue).sum() <= 0.05 * is_pink.sum()


@settings(max_examples=25)
@given(
    st.sampled_from(CLEAN),
    st.sampled_from(list(STAINS.values())),
    st.sampled_from(list(STAINS.values())),
    st.floats(0, 1),
    st.tuples(*[st.integers(230, 248)] * 3),
)
def test_another_stain_keeps_the_mask(data, name, first, second, share, glass):
    pixels = overview(data, name)
    before, _ = masks(pixels)
    amount = amount_of_stain(pixels, np.median(pixels[~before], axis=0))
    absorbance = share * np.array(first) + (1 - share) * np.array(second)
    after, _ = masks(through_jpeg(dyed(amount / np.median(amount[before]), absorbance, glass)))
    assert 2 * (before & after).sum() / (before.sum() + after.sum()) > 0.9


@pytest.mark.parametrize("pen", PENS)
def test_a_stroke_across_glass_and_tissue_is_dropped(data, pen):
    pixels = overview(data, CLEAN[1])
    before, _ = masks(pixels)
    y, x = deepest_point(before)
    drawing = Image.new("L", before.shape[::-1])
    ImageDraw.Draw(drawing).line([(0, 0), (x, y), (x + 60, y)], fill=1, width=18, joint="curve")
    stroke = np.asarray(drawing)
    after, _ = masks(through_jpeg(pixels * np.array(PENS[pen]) ** ndimage.gaussian_filter(stroke * 1.0, 1)[..., None]))
    assert after[stroke > 0].mean() < 0.1 and after[before & (stroke == 0)].mean() > 0.95


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("pigment", PIGMENTS)
def test_a_patch_of_pigment_is_tissue(data, name, pigment):
    pixels = overview(data, name)
    (y, x), (rows, columns) = deepest_point(masks(pixels)[0]), np.indices(pixels.shape[:2])
    patch, amount = np.hypot(rows - y, columns - x) < 25, amount_of_stain(pixels, (246, 246, 246)).clip(0)
    pigmented = np.where(patch[..., None], dyed(amount / np.median(amount[patch]), PIGMENTS[pigment]), pixels)
    assert masks(through_jpeg(pigmented))[0][patch].mean() > 0.9


def test_air_under_the_coverslip_is_neither_tissue_nor_ink(data):
    pixels = np.pad(overview(data, CLEAN[1]), ((0, 0), (200, 0), (0, 0)), mode="edge")
    rows, columns = np.indices(pixels.shape[:2])
    distance = np.hypot(rows - 150, columns - 100)
    passes = np.select([distance < 68, distance < 71], [0.88, 0.45], 1)
    tissue, ink = masks(through_jpeg(pixels * ndimage.gaussian_filter(passes, 0.7)[..., None]))
    assert (tissue | ink)[distance < 75].mean() < 0.02
