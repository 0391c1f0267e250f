import shutil
import struct
import sys
from types import SimpleNamespace

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import Transform
from pulmo_ray.slides.generate import write_svs
from pulmo_ray.slides.grid import tile_geometry
from pulmo_ray.slides.tiles import read_tiles
from tests.support import damage, make_slide, open_one, section

RAW = Transform(size=256, resize=256)


def tiles_of(path, transform=RAW, batch=7, parts=1, **options):
    """Tiles by corner, the corners of damaged ones, the tile's side, and the reader."""
    with open_one(path, **options) as opened:
        grid = opened.grid(*tile_geometry(opened.slide, opened.scale[0], 128, transform.resize))
        corners = list(zip(grid.x.tolist(), grid.y.tolist(), strict=True))
        batches = [
            b for part in range(parts) for b in read_tiles(opened.slide, grid, [transform], batch, (part, parts))
        ]
        assert sorted(row for b in batches for row in [*b.rows, *b.damaged]) == list(range(len(grid)))
        tiles = {corners[row]: tile for b in batches for row, tile in zip(b.rows, b.views[0], strict=True)}
        return tiles, {corners[row] for b in batches for row in b.damaged}, grid.tile_px, opened.slide.reader


def by_openslide(path, corner, side, size):
    with openslide.OpenSlide(path) as slide:
        tile = slide.read_region(corner, 0, (side, side)).convert("RGB")
    return np.asarray(tile.resize((size, size), Image.Resampling.BILINEAR)).astype(float)


@pytest.mark.parametrize(("mpp", "parts"), [(0.5, 1), (0.25, 3), (0.37, 2)])
def test_pixels_are_those_of_openslide_and_pillow(tmp_path, mpp, parts):
    path = make_slide(tmp_path / "a.svs", mpp=mpp)
    tiles, damaged, side, reader = tiles_of(path, Transform(), parts=parts)
    assert (len(tiles), damaged, side) == (12, set(), round(128 / mpp))
    assert reader == ("cucim" if sys.platform == "linux" else "openslide")
    for corner, tile in tiles.items():
        assert np.abs(tile - by_openslide(path, corner, side, 224)).mean() < 0.05


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [("CMU-1-Small-Region.svs", {}, 0.05), ("TCGA-CR-7395-01A-01-TS1.svs", {"mpp": 0.5}, 0.6)],
)
def test_real_aperio_slides(data, name, options, limit):
    tiles, damaged, side, _ = tiles_of(data / "slides" / name, Transform(), **options)
    assert len(tiles) > 20 and not damaged
    for corner, tile in tiles.items():
        assert np.abs(tile - by_openslide(data / "slides" / name, corner, side, 224)).mean() < limit


def test_the_exact_resize_is_pillows(tmp_path):
    with open_one(path := make_slide(tmp_path / "a.svs")) as opened:
        grid = opened.grid(256, 0)
        [batch] = read_tiles(opened.slide, grid, [Transform()], 64, exact=True)
    for row, tile in zip(batch.rows, batch.views[0], strict=True):
        np.testing.assert_array_equal(tile, by_openslide(path, (int(grid.x[row]), int(grid.y[row])), 256, 224))


def test_real_ome_tiff(data):
    path = data / "slides" / "OS-1-detail.ome.tif"
    tiles, _, side, _ = tiles_of(path, Transform())
    whole = tifffile.imread(path)
    whole = np.moveaxis(whole, 0, 2) if whole.shape[0] == 3 else whole
    assert tiles and side == pytest.approx(128 / 0.227, abs=2)
    for (x, y), tile in tiles.items():
        expected = Image.fromarray(whole[y : y + side, x : x + side]).resize((224, 224), Image.Resampling.BILINEAR)
        assert np.abs(tile - np.asarray(expected, float)).mean() < 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("TCGA-CR-7395-01A-01-TS1.svs", "no scale"),
        ("test3-TRITC 2 (560).ndpi", "not brightfield"),
        ("dicom_camelyon_jpeg", "too coarse"),
    ],
)
def test_real_slides_that_cannot_be_tiled_say_why(data, name, cause):
    with pytest.raises(SlideError, match=cause), open_one(data / "slides" / name) as opened:
        assert opened.masks
        tile_geometry(opened.slide, opened.scale[0], 128, 224)


SCALE = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
WRITERS = {
    "plain.png": lambda path, pixels: Image.fromarray(pixels).save(path),
    "strips.tif": lambda path, pixels: tifffile.imwrite(path, pixels, rowsperstrip=100, compression="lzw"),
    "deflate.tif": lambda path, pixels: tifffile.imwrite(path, pixels, tile=(240, 240), compression="zlib", **SCALE),
    "predicted.tif": lambda path, pixels: tifffile.imwrite(
        path, pixels, tile=(240, 240), compression="lzw", predictor=True, **SCALE
    ),
    "zstd.tif": lambda path, pixels: tifffile.imwrite(path, pixels, tile=(240, 240), compression="zstd", **SCALE),
    "planes.ome.tif": lambda path, pixels: tifffile.imwrite(
        path,
        np.moveaxis(pixels, 2, 0),
        photometric="rgb",
        planarconfig="separate",
        tile=(128, 128),
        metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5},
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_lossless_formats_give_the_pixels_that_were_written(tmp_path, name):
    WRITERS[name](tmp_path / name, section())
    tiles, *_ = tiles_of(tmp_path / name, **({"mpp": 0.5} if name in ("plain.png", "strips.tif") else {}))
    assert len(tiles) == 12
    for (x, y), tile in tiles.items():
        np.testing.assert_array_equal(tile, section()[y : y + 256, x : x + 256])


def test_a_coarser_level_shows_the_same_place(tmp_path):
    path = make_slide(tmp_path / "a.svs", tiles=4, mpp=0.125)
    tiles, _, side, _ = tiles_of(path, Transform())
    with open_one(path) as opened:
        assert tile_geometry(opened.slide, 0.125, 128, 224) == (1024, 1)
    for corner, tile in tiles.items():
        assert np.abs(tile - by_openslide(path, corner, side, 224)).mean() < 3


@pytest.mark.parametrize("whole", [True, False])
def test_exactly_the_tiles_that_openslide_rejects_are_dropped(tmp_path, whole):
    path = make_slide(tmp_path / "a.svs", tiles=30)
    damage(path, whole)
    tiles, damaged, side, _ = tiles_of(path)
    assert 1 <= len(damaged) <= 4
    for corner in damaged:
        with pytest.raises(openslide.OpenSlideError):
            by_openslide(path, corner, side, side)
    for corner, tile in tiles.items():
        np.testing.assert_array_equal(tile, by_openslide(path, corner, side, side))


def test_transparent_and_unscanned_regions_are_white(tmp_path):
    rgba = np.dstack([section(), np.full(section().shape[:2], 255, np.uint8)])
    rgba[256:512] = 0
    Image.fromarray(rgba).save(tmp_path / "clear.png")
    side = len(rgba) // 256
    stored = [
        None if row == 1 else section()[row * 256 :, column * 256 :][:256, :256]
        for row in range(side)
        for column in range(side)
    ]
    tifffile.imwrite(
        tmp_path / "sparse.tif",
        iter(stored),
        shape=section().shape,
        dtype=np.uint8,
        tile=(256, 256),
        compression="jpeg",
    )
    for name in ("clear.png", "sparse.tif"):
        with open_one(tmp_path / name, mpp=0.5) as opened:
            assert (opened.slide.read(0, 0, 256, 900, 256) == 255).all()
            assert not opened.masks[0][:15].any()


def claim_width(path, width):
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages.first.tags["ImageWidth"].valueoffset
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<I", width))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:100_000]), "truncated"),
        (lambda path: path.write_bytes(b"<html>Access denied</html>"), "not a readable slide"),
        (lambda path: claim_width(path, 2_000_000_000), "absurd size"),
        (lambda path: claim_width(path, 900_000), "absurd size"),
        (lambda path: write_svs(str(path), section(), None), "no scale"),
        (lambda path: write_svs(str(path), section(), 0.025), "absurd 0.025"),
        (
            lambda path: tifffile.imwrite(path, section(), tile=(256, 256), resolution=(72, 72), resolutionunit="inch"),
            "absurd 352",
        ),
    ],
)
def test_broken_files_name_their_cause(tmp_path, spoil, cause):
    spoil(make_slide(tmp_path / "a.svs"))
    with pytest.raises(SlideError, match=cause), open_one(tmp_path / "a.svs") as opened:
        assert opened.scale


def test_a_folders_mpp_fills_gaps_and_a_files_overrides(tmp_path):
    path = make_slide(tmp_path / "a.svs")
    for where, expected in [(tmp_path, (0.5, "vendor")), (path, (0.25, "user"))]:
        with open_one(where, mpp=0.25) as opened:
            assert opened.scale == expected


@pytest.mark.parametrize(
    ("mpp", "tile_um", "side"),
    [
        (0.2527, 128, 512),
        (0.265, 128, 483),
        (0.499, 256, 512),
        (0.46, None, 256),
        (0.265, None, 512),
        (0.12, None, 1024),
    ],
)
def test_tile_size_follows_microns_or_the_paper(tmp_path, mpp, tile_um, side):
    with open_one(make_slide(tmp_path / "a.svs")) as opened:
        assert tile_geometry(opened.slide, mpp, tile_um, 224) == (side, 0)


def test_kfb_goes_through_its_plug_in_if_there_is_one(tmp_path, monkeypatch):
    shutil.copy(path := make_slide(tmp_path / "a.svs"), tmp_path / "b.kfb")
    monkeypatch.setitem(sys.modules, "kfbslide", None)
    with pytest.raises(SlideError, match="need the package kfbslide"):
        tiles_of(tmp_path / "b.kfb")
    monkeypatch.setitem(sys.modules, "kfbslide", SimpleNamespace(OpenSlide=openslide.OpenSlide))
    tiles, _, _, reader = tiles_of(tmp_path / "b.kfb")
    assert reader == "kfbslide"
    np.testing.assert_equal(tiles, tiles_of(path)[0])
