"""Which images in a TIFF file are scanned regions, which are their reduced copies, and at what scale."""

import math
import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
import simplejpeg
import tifffile

from pulmo_ray.base.errors import SlideError

_MICRONS = {
    "nm": 1e-3,
    "µm": 1,
    "μm": 1,
    "um": 1,
    "micron": 1,
    "microns": 1,
    "\\u00B5m": 1,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
}
_MICRONS_PER_RESOLUTION_UNIT: dict[int, float] = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
_NOT_A_SCAN = re.compile("label|macro|overview|thumbnail|preview", re.IGNORECASE)


@dataclass(frozen=True)
class TiffLevel:
    """One level: a page, or a page for each channel. `width` and `height` leave out any padding."""

    pages: list[Any]
    width: int
    height: int
    downsample: float

    @property
    def is_padded(self) -> bool:
        return self.width != self.pages[0].keyframe.imagewidth or self.height != self.pages[0].keyframe.imagelength


@dataclass(frozen=True)
class TiffLayout:
    """The `scenes` are the scanned regions, each as its levels, with the largest first.

    `mpp` is their µm per pixel along x and y, if the file states it, and `mpp_source` says where.
    """

    scenes: list[list[TiffLevel]]
    mpp: tuple[float, float] | None
    mpp_source: str
    notes: list[str]


def holds_ycbcr_as_rgb(page: Any) -> bool:
    """Whether JPEG tiles that are tagged RGB are YCbCr by their own headers. Trusting the tag turns glass salmon."""
    if page.compression != tifffile.COMPRESSION.JPEG or page.photometric != tifffile.PHOTOMETRIC.RGB:
        return False
    if page.samplesperpixel != 3 or page.planarconfig != tifffile.PLANARCONFIG.CONTIG:
        return False
    index = int(np.argmax(page.databytecounts))
    page.parent.filehandle.seek(page.dataoffsets[index])
    try:
        data = whole_jpeg(page.parent.filehandle.read(page.databytecounts[index]), page.jpegtables)
        return b"JFIF\0" in data[:12] or simplejpeg.decode_jpeg_header(data)[3] != "444"
    except ValueError:
        return False


def whole_jpeg(data: bytes, tables: bytes | None) -> bytes:
    return tables[:-2] + data[2:] if tables else data


def _resolution(page: Any) -> tuple[float, float] | None:
    return page.resolution if "XResolution" in page.tags and all(page.resolution) else None


def _level(base: Any, pages: list[Any]) -> TiffLevel | None:
    """Take `pages` as a reduced copy of `base`, or return None if they cannot be one.

    Some writers pad each level to whole tiles, so that the ratio of sizes is not the scale. The evidence is, in this
    order: the levels' own resolutions, a whole-number ratio of sizes, and a power of two that explains the padding.
    """
    page = pages[0].keyframe
    full, own = np.array([base.imagewidth, base.imagelength]), np.array([page.imagewidth, page.imagelength])
    tile, ratio = np.array([page.tilewidth or 1, page.tilelength or 1]), base.imagewidth / page.imagewidth

    def fits(downsample: float) -> bool:
        return bool((np.abs(full / downsample - own) <= 1.5).all())

    def is_padded_from(downsample: float) -> bool:
        spare = own - full / downsample
        return bool((own % tile == 0).all() and (spare > -1).all() and (spare < tile).all())

    if ratio < 1:
        return None
    ours, theirs = _resolution(base), _resolution(page)
    stated = ours[0] / theirs[0] if ours and theirs and base.resolutionunit == page.resolutionunit else 1
    powers = [2.0**power for power in range(1, 12) if is_padded_from(2.0**power)]
    if stated > 1.05 and not fits(stated) and is_padded_from(stated):
        downsample = stated
    elif ratio > 1.05 and (fits(stated) or (fits(round(ratio)) and (not powers or round(ratio) in powers))):
        return TiffLevel(pages, page.imagewidth, page.imagelength, ratio)
    elif len(powers) == 1:
        downsample = powers[0]
    elif ratio > 1.05 and not powers and fits(ratio):
        return TiffLevel(pages, page.imagewidth, page.imagelength, ratio)
    else:
        return None
    width, height = np.minimum(np.round(full / downsample), own).astype(int).tolist()
    return TiffLevel(pages, width, height, downsample)


def _pyramid(base: list[Any], reduced: list[list[Any]]) -> list[TiffLevel]:
    frame = base[0].keyframe
    levels = [TiffLevel(base, frame.imagewidth, frame.imagelength, 1.0), *(_level(frame, pages) for pages in reduced)]
    by_scale = {round(level.downsample, 2): level for level in levels[::-1] if level}
    return [by_scale[scale] for scale in sorted(by_scale)]


def _require_colour(series: Any, may_be_scenes: bool) -> None:
    sizes, page = series.sizes, series.keyframe
    channels = sizes.get("sample", 1) * sizes.get("channel", 1)
    is_colour = channels == 3 or (channels == 4 and page.photometric == tifffile.PHOTOMETRIC.RGB)
    if series.dtype != np.uint8 or not is_colour:
        planes = series.size // (page.imagewidth * page.imagelength)
        raise SlideError(f"not brightfield RGB: {planes} channel(s) of {series.dtype}, as in fluorescence or greyscale")
    if series.size != channels * page.imagewidth * page.imagelength and not may_be_scenes:
        raise SlideError(f"a stack of images ({series.axes} {series.shape}). Export one plane")


def _ome_layout(tiff: tifffile.TiffFile) -> TiffLayout:
    images = ElementTree.fromstring(tiff.ome_metadata or "").findall(".//{*}Pixels")

    def scale(index: int) -> tuple[float, float] | None:
        if "PhysicalSizeX" not in (facts := images[index].attrib):
            return None
        x, y = (
            float(facts.get(key, facts["PhysicalSizeX"])) * _MICRONS.get(facts.get(f"{key}Unit", "µm"), 0)
            for key in ("PhysicalSizeX", "PhysicalSizeY")
        )
        return x, y

    (first, largest), *others = sorted(enumerate(tiff.series), key=lambda item: -item[1].size)
    _require_colour(largest, may_be_scenes=False)
    chosen, notes, mpp = [largest], [], scale(first)
    for index, series in others:
        if _NOT_A_SCAN.search(series.name) or any(_level(scene.keyframe, list(series.pages)) for scene in chosen):
            continue
        own = scale(index)
        is_alike = series.dtype == largest.dtype and series.axes == largest.axes
        if is_alike and mpp and own and math.isclose(own[0], mpp[0], rel_tol=0.02):
            chosen.append(series)
        else:
            size = f"{series.keyframe.imagewidth:,} x {series.keyframe.imagelength:,} px"
            notes.append(f"an image of {size} is left out, as it does not have the largest one's scale and channels")
    scenes = [_pyramid(list(s.pages), [list(level.pages) for level in s.levels[1:]]) for s in chosen]
    return TiffLayout(scenes, mpp, "vendor", notes) if mpp else TiffLayout(scenes, *_tagged_mpp(tiff, largest), notes)


def _tagged_mpp(tiff: tifffile.TiffFile, series: Any) -> tuple[tuple[float, float] | None, str]:
    page = series.keyframe
    if tiff.is_svs and (stated := re.search(r"\|\s*MPP\s*=\s*([\d.]+)", page.description)):
        return (float(stated[1]), float(stated[1])), "vendor"
    microns, source = _MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit), "tiff"
    if (unit := (tiff.imagej_metadata or {}).get("unit")) in _MICRONS:
        microns, source = _MICRONS[unit], "vendor"
    if not microns or not (resolution := _resolution(page)):
        return None, source
    return (microns / resolution[0], microns / resolution[1]), source


def _plain_scenes(tiff: tifffile.TiffFile, base: Any) -> list[list[TiffLevel]]:
    """Sort tiled pages into scenes. A label or a macro image is in strips, or has no scale in common with a scan."""
    pages = [page.aspage() for page in tiff.pages]
    pages += [reduced.aspage() for page in pages for reduced in page.pages or ()]
    scenes: list[list[Any]] = []
    for page in sorted((page for page in pages if page.is_tiled), key=lambda page: (page.is_reduced, page.offset)):
        if page.samplesperpixel != base.samplesperpixel or page.dtype != base.dtype:
            continue
        is_full_scale = not page.is_reduced and _resolution(page) == _resolution(base)
        # A reduced copy belongs to the last scene before it in the file that it fits.
        earlier = sorted(scenes, key=lambda scene: (scene[0].offset < page.offset, scene[0].offset), reverse=True)
        fitting = [s for s in earlier if (not is_full_scale or page.size < s[0].size) and _level(s[0], [page])]
        if fitting:
            fitting[0].append(page)
        elif page.offset == base.offset or (is_full_scale and not _NOT_A_SCAN.search(page.description)):
            scenes.append([page])
    scenes.sort(key=lambda scene: -scene[0].size)
    return [_pyramid(scene[:1], [[page] for page in scene[1:]]) for scene in scenes]


def read_layout(tiff: tifffile.TiffFile) -> TiffLayout:
    """Find a file's scans, or raise a SlideError if they are not brightfield colour."""
    if tiff.is_ome:
        return _ome_layout(tiff)
    series = max(tiff.series, key=lambda series: series.keyframe.size)
    page = series.keyframe
    is_by_pages = page.is_tiled and page.samplesperpixel >= 3 and not set(series.axes) & set("ZT")
    _require_colour(series, may_be_scenes=is_by_pages)
    if is_by_pages:
        scenes = _plain_scenes(tiff, page)
    else:
        scenes = [_pyramid(list(series.pages), [list(level.pages) for level in series.levels[1:]])]
    return TiffLayout(scenes, *_tagged_mpp(tiff, series), [])
