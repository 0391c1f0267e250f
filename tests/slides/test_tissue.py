import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.generate import write_svs
from pulmo_ray.slides.grid import lay_grid
from tests.support import corners_of, make_slide, masks_of, open_one, section, write_scn


def test_a_real_coverslip_edge_is_not_tissue(data):
    assert masks_of(data / "overviews/tupac_127-rgb.png", mpp=16)[0][40:70, 320:].mean() < 0.02


@pytest.mark.parametrize(
    "name", ["birl_Izd2-29-041-w35_HE.jpg", "tupac_127-rgb.png", "tupac_21-rgb.png", "tupac_498-rgb.png"]
)
def test_whatever_is_pink_in_real_overviews_is_kept(data, name):
    red, green, _ = np.moveaxis(np.asarray(Image.open(data / "overviews" / name).convert("RGB"), int), 2, 0)
    tissue, _ = masks_of(data / "overviews" / name, mpp=16)
    assert tissue[(red - green > 20) & (green > 100)].mean() > 0.95


def test_real_blue_tumour_is_kept_and_glass_is_not(data, tmp_path):
    patches = [
        p for kind in ("lung_aca", "lung_scc") for p in sorted((data / "lung_patches" / kind).iterdir())[::20][:50]
    ]
    image = Image.new("RGB", (12 * 256, 12 * 256), (243, 243, 243))
    places = [(256 + index % 10 * 256, 256 + index // 10 * 256) for index in range(len(patches))]
    for patch, place in zip(patches, places, strict=True):
        image.paste(Image.open(patch).resize((256, 256)), place)
    write_svs(str(tmp_path / "a.svs"), np.asarray(image), 0.5)
    kept = corners_of(tmp_path / "a.svs")
    assert kept <= set(places) and len(kept) >= 0.98 * len(places)


@pytest.mark.parametrize("colour", [(20, 120, 70), (30, 60, 170), (15, 15, 15), (200, 20, 30)])
def test_pen_and_dark_edges_on_glass_add_no_tiles(tmp_path, colour):
    image = Image.fromarray(section())
    ImageDraw.Draw(image).rectangle([0, 0, image.width, 200], fill=colour)
    write_svs(str(tmp_path / "pen.svs"), np.asarray(image), 0.5)
    assert corners_of(tmp_path / "pen.svs") == corners_of(make_slide(tmp_path / "clean.svs"))


def test_a_blank_slide_stays_blank(tmp_path):
    noise = np.random.default_rng(0).normal(0, 2, (1500, 1500, 3))
    write_svs(str(tmp_path / "a.svs"), (noise + np.array([240, 238, 242])).astype(np.uint8), 0.5)
    assert not masks_of(tmp_path / "a.svs")[0].any()


def test_air_spaces_are_a_setting(tmp_path):
    pixels = np.array(section(tiles=30))
    middle = len(pixels) // 512 * 256
    pixels[middle : middle + 256, middle : middle + 256] = 243
    write_svs(str(tmp_path / "a.svs"), pixels, 0.5)
    assert corners_of(tmp_path / "a.svs") - corners_of(tmp_path / "a.svs", max_hole_um=0) == {(middle, middle)}


def square(x, y, side):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


def test_users_masks_override(tmp_path):
    path = make_slide(tmp_path / "a.svs")
    (masks := tmp_path / "masks").mkdir()
    side = len(section()) // 256
    Image.fromarray(np.eye(side, dtype=np.uint8)).save(masks / "a.png")
    assert corners_of(path, masks=masks) == {(i * 256, i * 256) for i in range(side)}
    Image.new("L", (10, 50)).save(masks / "a.png")
    with pytest.raises(SlideError, match="another shape"):
        corners_of(path, masks=masks)
    (masks / "a.png").unlink()
    ring = {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [square(0, 0, 768), square(256, 256, 256)]},
    }
    for document in (ring, [ring], {"type": "FeatureCollection", "features": [ring]}):
        (masks / "a.geojson").write_text(json.dumps(document))
        assert corners_of(path, masks=masks) == {(x, y) for x in (0, 256, 512) for y in (0, 256, 512)} - {(256, 256)}


def test_a_bounds_offset_moves_tiles_and_qupath_masks_alike(tmp_path):
    path, side = write_scn(tmp_path / "a.scn", section()), len(section())
    assert corners_of(path) == {(x + 3072, y + 1280) for x, y in corners_of(make_slide(tmp_path / "b.svs"))}
    with open_one(path) as opened:
        assert opened.slide.bounds == (3072, 1280, side, side)
        assert (opened.slide.read(0, 0, 0, 500, 500) == 255).all()
    (masks := tmp_path / "masks").mkdir()
    (masks / "a.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [square(256, 512, 256)]}))
    assert corners_of(path, masks=masks) == {(3072 + 256, 1280 + 512)}


def area(x, y, side, **properties):
    return {
        "type": "Feature",
        "properties": properties,
        "geometry": {"type": "Polygon", "coordinates": [square(x, y, side)]},
    }


def test_tridents_masks_count_from_the_slides_corner(tmp_path):
    path, place = write_scn(tmp_path / "a.scn", section()), (3072 + 256, 1280 + 512)
    for feature, origin in [
        (area(*place, 256, tissue_id=0), "auto"),
        (area(*place, 256), "slide"),
        (area(256, 512, 256, tissue_id=0), "bounds"),
    ]:
        (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
        assert corners_of(path, masks=tmp_path, mask_origin=origin) == {place}


def test_what_qupath_ignores_is_no_tissue(tmp_path):
    path = make_slide(tmp_path / "a.svs")
    ignored, region = (
        area(512, 512, 256, classification={"name": "Ignore*"}),
        area(256, 256, 512, classification={"name": "Region*"}),
    )
    (tmp_path / "a.geojson").write_text(json.dumps([ignored, region]))
    assert corners_of(path, masks=tmp_path) == {(256, 256), (256, 512), (512, 256)}
    (tmp_path / "a.geojson").write_text(json.dumps([ignored]))
    assert corners_of(path) ^ corners_of(path, masks=tmp_path) == {(512, 512)}


@given(st.integers(0, 999), st.integers(2, 9), st.integers(3, 20))
def test_a_tiles_share_of_tissue_is_exact(seed, step, tile):
    mask = np.random.default_rng(seed).random((11, 14)) < 0.5
    full = mask.repeat(step, 0).repeat(step, 1)
    grid = lay_grid(type("Slide", (), {"size": full.shape[::-1]}), mask, tile, 0, 1e-5)
    shares = {
        (x, y): full[y : y + tile, x : x + tile].mean()
        for y in range(0, len(full) - tile + 1, tile)
        for x in range(0, full.shape[1] - tile + 1, tile)
    }
    expected = {corner: share for corner, share in shares.items() if share}
    assert list(zip(grid.x, grid.y, strict=True)) == list(expected)
    np.testing.assert_allclose(grid.tissue, list(expected.values()), atol=1e-5)
