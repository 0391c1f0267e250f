import io
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.interpolate import RegularGridInterpolator

from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.report import heatmaps
from pulmo_ray.report.heatmaps import Canvas, Frame, scaled


def canvas(corners, **facts):
    info = ShardInfo(slide_id="a", fingerprint="", recipe=Recipe(encoder="toy"), tiles=len(corners), mpp=0.5, **facts)
    return Canvas(info, corners, Frame.of(info, corners), Image.new("RGB", Frame.of(info, corners).size))


@given(st.integers(2, 300), st.integers(2, 40), st.integers(100, 700), st.integers(0, 9999), st.integers(0, 9999))
def test_the_far_corner_is_drawn_on_its_tile(across, down, side, left, top):
    corners = np.array([[0, 0], [across - 1, down - 1]]) * side + (left, top)
    drawn = canvas(corners, tile_px=side, bounds=(left, top, across * side + 17, down * side + 5))
    image = Image.open(io.BytesIO(drawn.png(np.array([0.0, 1.0]))))
    frame = json.loads(image.info["pulmo"])
    pixels = np.asarray(image)[: frame["size"][1], : frame["size"][0]].astype(int)
    red = np.argwhere(pixels[..., 0] > pixels[..., 2])[:, ::-1]
    per_px = np.array([frame["width"], frame["height"]]) / frame["size"]
    assert (np.abs((red.mean(axis=0) + 0.5) * per_px + (left, top) - corners[1] - side / 2) <= per_px + side / 30).all()


def test_scores_are_interpolated_bilinearly():
    scores = np.random.default_rng(0).random((16, 20))
    pixels = np.asarray(canvas(np.argwhere(scores >= 0)[:, ::-1] * 256, tile_px=256).overlay(scores.ravel()))
    places = np.random.default_rng(1).integers(20, 490, (200, 2))
    expected = RegularGridInterpolator([np.arange(n) * 32 + 15.5 for n in scores.shape], scores)(places)
    found = np.abs(2 * pixels[*places.T][:, None].astype(int) - heatmaps.JET).sum(axis=2).argmin(axis=1) / 255
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_scaling():
    np.testing.assert_allclose(scaled(np.array([0.2, 0.3, 0.5])), [0, 1 / 3, 1])
    assert scaled(np.ones(1)) == 0.5
