import io

import numpy as np
import openslide
import pytest
import tifffile
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image

from pulmo_ray.base import storage
from pulmo_ray.viewer import deep_zoom
from tests.support import damage, make_slide, section, write_scn


def tile_of(path, *place):
    where = deep_zoom.SlideFiles((storage.stat(str(path)),), 1)
    return np.asarray(Image.open(io.BytesIO(deep_zoom.tile(where, *place))), float)


@pytest.mark.parametrize("kind", ["pyramid", "flat", "bounds"])
def test_tiles_are_openslides_at_every_level(kind, tmp_path):
    pixels, path = np.tile(section(), (3, 3, 1))[:2500, :3333], tmp_path / "a.svs"
    if kind == "pyramid":
        make_slide(path, tiles=60)
    elif kind == "flat":
        tifffile.imwrite(path, pixels, tile=(256, 256), compression="jpeg")
    else:
        path = write_scn(tmp_path / "a.scn", pixels[:1700])
    theirs, rng = DeepZoomGenerator(openslide.OpenSlide(path), 256, 0, limit_bounds=True), np.random.default_rng(0)
    for level, counts in list(enumerate(theirs.level_tiles))[6:]:
        for place in [np.subtract(counts, 1).tolist(), rng.integers(counts).tolist()]:
            ours, expected = tile_of(path, level, *place), np.asarray(theirs.get_tile(level, place))
            assert np.abs(np.subtract(ours.shape, expected.shape)).max() <= 1
            tall, wide = np.minimum(ours.shape, expected.shape)[:2]
            assert np.abs(ours[:tall, :wide] - expected[:tall, :wide]).mean() < 7


def test_a_damaged_tile_is_grey_and_not_junk(tmp_path):
    x, y, _ = damage(path := make_slide(tmp_path / "a.svs"), whole=True)
    level = int(np.ceil(np.log2(max(section().shape))))
    assert np.median(tile_of(path, level, x // 256, y // 256)) == pytest.approx(153, abs=2)
