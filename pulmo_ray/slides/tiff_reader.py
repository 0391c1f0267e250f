"""OME-TIFF and the TIFFs that OpenSlide does not take, through tifffile."""

import itertools
import logging
import math
from typing import Any
from xml.etree import ElementTree

import numpy as np
import simplejpeg
import tifffile
from PIL import Image

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.slide import DamagedPixels, Level, Slide, flatten

MAX_SEGMENT_PIXELS = 400_000_000
_MICRONS = {"nm": 1e-3, "µm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICRONS_PER_RESOLUTION_UNIT = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}

# It logs what is raised here as a slide's reason.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class TiffReader(Slide):
    reader = "tifffile"

    def __init__(self, path: str) -> None:
        self._tiff = tifffile.TiffFile(path, _multifile=False)
        try:
            self._describe()
        except BaseException:
            self.close()
            raise

    def _describe(self) -> None:
        # Labels and macro images are series too, but smaller ones.
        position, series = max(enumerate(self._tiff.series), key=lambda item: item[1].size)
        sizes, page = series.sizes, series.keyframe
        channels = sizes.get("sample", 1) * sizes.get("channel", 1)
        is_colour = channels == 3 or (channels == 4 and page.photometric == tifffile.PHOTOMETRIC.RGB)
        if series.dtype != np.uint8 or not is_colour:
            raise SlideError(f"not brightfield RGB: {channels} channel(s) of {series.dtype}")
        if series.size != channels * page.imagewidth * page.imagelength:
            raise SlideError(f"a stack of images ({series.axes} {series.shape}). Export one plane")
        if page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression in (1, 5, 8):
            raise SlideError("YCbCr pixels without JPEG compression are not supported. Export the image as RGB")
        if math.prod(page.chunks[:2]) > MAX_SEGMENT_PIXELS:
            raise SlideError(f"stored in pieces of over {MAX_SEGMENT_PIXELS:,} pixels. Save it as a tiled TIFF")
        self._channels = channels
        self._planes: list[list[Any]] = [list(level.pages) for level in series.levels]
        self._strips: dict[tuple[int, int], np.ndarray] = {}
        frames = [level.keyframe for level in series.levels]
        self.levels = [Level(f.imagewidth, f.imagelength, page.imagewidth / f.imagewidth) for f in frames]
        self.scanner = "ome-tiff" if self._tiff.is_ome else "tiff"
        if self._tiff.is_ome:
            pixels = ElementTree.fromstring(self._tiff.ome_metadata or "").findall(".//{*}Pixels")[position].attrib
            if "PhysicalSizeX" in pixels:
                x, y = (
                    float(pixels.get(key, pixels["PhysicalSizeX"])) * _MICRONS.get(pixels.get(f"{key}Unit", "µm"), 0)
                    for key in ("PhysicalSizeX", "PhysicalSizeY")
                )
                self.stated_mpp = (x, y)
                return
        microns = _MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit)
        if microns and "XResolution" in page.tags and all(page.resolution):
            self.stated_mpp = (microns / page.resolution[0], microns / page.resolution[1])
            self.mpp_source = "tiff"

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        region = np.full((height, width, self._channels), 255, np.uint8)
        frame = self._planes[level][0].keyframe
        step_y = frame.tilelength or frame.rowsperstrip
        step_x = frame.tilewidth or frame.imagewidth
        across, down = math.ceil(frame.imagewidth / step_x), math.ceil(frame.imagelength / step_y)
        # Channels lie together in one plane, or in a plane each: of one page, or of a page each.
        planes = list(itertools.product(self._planes[level], range(frame.shaped[0])))
        rows = range(y // step_y, (y + height - 1) // step_y + 1)
        columns = range(x // step_x, (x + width - 1) // step_x + 1)
        previous, self._strips = self._strips, {}
        for (channel, (page, plane)), row, column in itertools.product(enumerate(planes), rows, columns):
            index = (plane * down + row) * across + column
            if page.databytecounts[index]:
                key = (page.offset, index)
                segment = previous[key] if key in previous else self._decode(page, index)
                if not frame.is_tiled:  # A strip spans the image, so the next region needs it too.
                    self._strips[key] = segment
                top, left = row * step_y - y, column * step_x - x
                part = segment[max(-top, 0) : height - top, max(-left, 0) : width - left]
                tall, wide, deep = part.shape
                region[max(top, 0) :, max(left, 0) :, channel:][:tall, :wide, :deep] = part
        return region if self._channels == 3 else flatten(Image.fromarray(region))

    def _decode(self, page: Any, index: int) -> np.ndarray:
        self._tiff.filehandle.seek(page.dataoffsets[index])
        data = self._tiff.filehandle.read(page.databytecounts[index])
        tables = page.jpegtables
        try:
            if page.keyframe.compression == tifffile.COMPRESSION.JPEG:
                # imagecodecs fills a damaged JPEG with junk and says nothing; simplejpeg raises.
                whole = tables[:-2] + data[2:] if tables else data
                simplejpeg.decode_jpeg(whole, colorspace="GRAY", min_height=1, min_width=1, strict=True)
            return page.keyframe.decode(data, index, jpegtables=tables)[0][0]
        except (ValueError, RuntimeError) as error:
            raise DamagedPixels(str(error)) from error

    def close(self) -> None:
        self._tiff.close()
