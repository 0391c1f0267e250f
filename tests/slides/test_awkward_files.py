"""Files as scanners and converters really write them."""

import shutil
import sys

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from pulmo_ray.base.errors import SlideError
from pulmo_ray.config.slides import CheckConfig, SlideOptions
from pulmo_ray.pipelines.check.workers import look_at
from pulmo_ray.pipelines.doctor import _loads
from pulmo_ray.slides import formats
from pulmo_ray.slides.sources import find_slides
from tests.slides.pictures import GLASS, TILE, block, mosaic, on_glass, restained, tiff_options, write_tiff
from tests.support import corners_of, open_one


def looked_at(path):
    """What `check` finds, by slide, and its notes on the folder."""
    config = CheckConfig.parse({"slides": path, "out": "unused"})
    sources, notes = find_slides(config)
    return {source.slide_id: next(look_at(source, config)).row for source in sources}, notes


def ink_share(path):
    return looked_at(path)[0][path.stem]["ink"]


@pytest.mark.parametrize(
    ("absorbance", "glass"), [((0.25, 0.18, 0.15), (228, 224, 234)), ((0.4, 0.5, 0.55), GLASS)], ids=["blue", "brown"]
)
def test_an_immunostain_is_tissue(data, tmp_path, absorbance, glass):
    path = write_tiff(tmp_path / "a.tif", on_glass(restained(mosaic(data), absorbance, glass), glass))
    assert corners_of(path) == block() and ink_share(path) == 0


def test_pale_red_pen_on_glass_is_ink(data, tmp_path):
    pixels = on_glass(mosaic(data))
    pixels[:, :TILE] = pixels[:, :TILE] * [0.95, 0.45, 0.58]
    path = write_tiff(tmp_path / "a.tif", pixels)
    assert corners_of(path) == block() and ink_share(path) > 0.2


def test_black_pen_is_ink_though_tissue_shows_through(data, tmp_path):
    pixels = on_glass(restained(mosaic(data), (0.15, 0.5, 0.25)))
    stroke = pixels[TILE : 5 * TILE, 3 * TILE : 4 * TILE]
    stroke[:] = stroke * [0.35, 0.28, 0.35]
    path = write_tiff(tmp_path / "a.tif", pixels)
    assert corners_of(path) == block(columns=[2, 4, 5]) and ink_share(path) > 0.2


@pytest.mark.parametrize("fill", [0, 255])
def test_a_converters_fill_is_neither_tissue_nor_ink(data, tmp_path, fill):
    pixels = np.pad(on_glass(mosaic(data)), ((0, 12 * TILE), (0, 12 * TILE), (0, 0)), constant_values=fill)
    pixels[:190] = pixels[:, :410] = fill
    path = write_tiff(tmp_path / "a.tif", pixels)
    assert corners_of(path) == block() and ink_share(path) == 0


def test_an_image_without_glass_is_all_tissue(data, tmp_path):
    for absorbance in [(0.25, 0.18, 0.15), (0.2, 0.6, 0.3)]:
        path = write_tiff(tmp_path / "a.tif", restained(mosaic(data), absorbance))
        assert corners_of(path) == block(range(4), range(4))


def test_deflate_with_a_predictor_is_read(data, tmp_path):
    path = write_tiff(tmp_path / "a.tif", pixels := on_glass(mosaic(data)), compression="zlib", predictor=True)
    assert corners_of(path) == block()
    with open_one(path) as opened:
        np.testing.assert_array_equal(opened.slide.read(0, 500, 300, 400, 200), pixels[300:500, 500:900])


@pytest.mark.parametrize("states_each_scale", [True, False])
def test_levels_that_are_padded_to_whole_tiles_keep_their_scale(data, tmp_path, states_each_scale):
    pixels = np.full((18 * TILE, 18 * TILE, 3), GLASS, np.uint8)
    pixels[13 * TILE : 17 * TILE, 13 * TILE : 17 * TILE] = mosaic(data)
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        for step in (1, 2, 4, 8):
            small = Image.fromarray(pixels).reduce(step)
            padded = Image.new("RGB", (-(-small.width // 512) * 512,) * 2, GLASS)
            padded.paste(small)
            options = tiff_options(0.5 * step if states_each_scale else 0.5, tile=(512, 512))
            tiff.write(np.asarray(padded), subfiletype=int(step > 1), **options)
    assert corners_of(path) == block(range(13, 17), range(13, 17))


@pytest.mark.parametrize("is_ome", [True, False])
def test_every_scene_is_tiled(data, tmp_path, is_ome):
    scenes = [on_glass(mosaic(data, seed)) for seed in range(2)]
    with tifffile.TiffWriter(path := tmp_path / "a.tif", ome=is_ome) as tiff:
        for pixels in scenes:
            facts = {"axes": "YXS", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5} if is_ome else None
            tiff.write(pixels, **tiff_options(metadata=facts, compression="zlib"))
    assert corners_of(path) == block() | block(rows=range(17, 21))
    with open_one(path) as opened:
        np.testing.assert_array_equal(opened.slide.read(0, 0, 16 * TILE, 8 * TILE, 6 * TILE), scenes[1])
        assert "2 scanned regions" in opened.slide.notes[0]


def test_ycbcr_under_an_rgb_tag_has_its_true_colours(data, tmp_path):
    with tifffile.TiffFile(path := write_tiff(tmp_path / "a.tif", on_glass(mosaic(data))), mode="r+") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    assert corners_of(path) == block()
    with open_one(path) as opened:
        assert np.abs(opened.slide.read(0, 0, 0, 8 * TILE, 6 * TILE) - on_glass(mosaic(data)).astype(int)).mean() < 2


def test_imagej_states_the_scale_its_own_way(data, tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, on_glass(mosaic(data)), imagej=True, resolution=(2, 2), metadata={"unit": "micron"})
    assert looked_at(path)[0]["a"]["mpp"] == 0.5 and corners_of(path) == block()


def test_every_file_in_a_folder_is_read_or_named(data, tmp_path):
    for name in ("plain.tif", "akoya.qptiff"):
        write_tiff(tmp_path / name, on_glass(mosaic(data)))
    for name in ("olympus.vsi", "zeiss.czi", "argos.avs", "a.xyz", "b.xyz", "pixels.jpg"):
        (tmp_path / name).write_bytes(bytes(2000))
    (tmp_path / "hamamatsu.vms").write_text("[Virtual Microscope Specimen]\nImageFile=pixels.jpg\n")
    (tmp_path / "archive").mkdir()
    for index, file in enumerate((data / "slides/dicom_camelyon_jpeg").iterdir()):
        shutil.copyfile(file, tmp_path / "archive" / f"I{index}")

    rows, notes = looked_at(tmp_path)
    assert set(rows) == {"plain", "akoya", "olympus", "zeiss", "argos", "hamamatsu", "archive"}
    assert rows["plain"]["tiles"] == rows["akoya"]["tiles"] == 16
    assert rows["archive"]["reader"] == "openslide" and rows["archive"]["tissue"] > 0.05
    assert ".vsi is not supported" in rows["olympus"]["reason"]
    assert notes == ["Passed over 2 files of no known slide format: .xyz (2)."]
    assert len(find_slides(SlideOptions.parse({"slides": tmp_path / "hamamatsu.vms"}))[0][0].files) == 2


def test_an_mrxs_without_its_folder_says_so(data, tmp_path):
    Image.fromarray(mosaic(data)).save(tmp_path / "lonely.mrxs", "JPEG")
    assert "its folder 'lonely', which holds the pixels, is missing" in looked_at(tmp_path)[0]["lonely"]["reason"]


def test_fluorescence_is_not_called_damaged(data, tmp_path):
    glow = np.moveaxis(~mosaic(data) // 3, 2, 0)
    tifffile.imwrite(tmp_path / "a.qptiff", glow, photometric="minisblack", metadata=None)
    assert looked_at(tmp_path)[0]["a"]["reason"].startswith("not brightfield")


def test_a_ventana_variant_is_not_called_damaged(tmp_path, monkeypatch):
    def refuse(path):
        raise openslide.OpenSlideError('Bad direction attribute "LEFT"')

    monkeypatch.setattr(formats, "OpenSlideReader", refuse)
    (tmp_path / "a.bif").write_bytes(b"II+\0")
    with pytest.raises(SlideError, match=r"^this variant of Ventana's BIF.*Convert it"):
        formats.open_slide(str(tmp_path / "a.bif"))


def test_a_plug_in_without_its_libraries_is_reported(tmp_path, monkeypatch):
    (tmp_path / "opensdpc.py").write_text("raise RuntimeError('set LD_LIBRARY_PATH')")
    (tmp_path / "a.sdpc").write_bytes(bytes(100))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "opensdpc", raising=False)
    assert "LD_LIBRARY_PATH" in _loads("opensdpc")
    with pytest.raises(SlideError, match=r"need the package opensdpc.*LD_LIBRARY_PATH"):
        formats.open_slide(str(tmp_path / "a.sdpc"))


def test_openslide_has_the_fix_for_crafted_bif_files():
    assert tuple(map(int, openslide.__library_version__.split("."))) >= (4, 0, 1)


def test_a_colour_profile_changes_no_pixel(data, tmp_path):
    from PIL import ImageCms

    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    with open_one(write_tiff(tmp_path / "a.tif", mosaic(data), compression="zlib", iccprofile=profile)) as opened:
        np.testing.assert_array_equal(opened.slide.read(0, 0, 0, 4 * TILE, 4 * TILE), mosaic(data))
