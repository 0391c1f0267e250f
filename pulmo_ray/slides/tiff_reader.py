"""OME-TIFF and the TIFFs that OpenSlide does not take, through tifffile."""

import itertools
import logging
import math
from typing import Any

import numpy as np
import simplejpeg
import tifffile
from PIL import Image

from pulmo_ray.base.errors import SlideError, format_list
from pulmo_ray.slides.slide import DamagedPixels, Level, Slide, flatten
from pulmo_ray.slides.tiff_layout import TiffLevel, holds_ycbcr_as_rgb, read_layout, whole_jpeg

MAX_SEGMENT_PIXELS = 400_000_000
# Scenes lie one below another, each from a multiple of this, so that tiles of the usual sizes start at its corner.
_SCENE_STEP = 4096

# It logs what is raised here as a slide's reason.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def _require_supported(page: Any) -> None:
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise SlideError(f"its compression ({page.compression}) is not supported. Convert it to a tiled JPEG TIFF")
    if page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression in (1, 5, 8):
        raise SlideError("YCbCr pixels without JPEG compression are not supported. Export the image as RGB")
    if math.prod(page.chunks[:2]) > MAX_SEGMENT_PIXELS:
        raise SlideError(f"stored in pieces of over {MAX_SEGMENT_PIXELS:,} pixels. Save it as a tiled TIFF")


def _at_scale(scene: list[TiffLevel], downsample: float) -> TiffLevel | None:
    return next((level for level in scene if math.isclose(level.downsample, downsample, rel_tol=0.002)), None)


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
        layout = read_layout(self._tiff)
        self.stated_mpp, self.mpp_source, self.notes = layout.mpp, layout.mpp_source, tuple(layout.notes)
        self.scanner = "ome-tiff" if self._tiff.is_ome else "tiff"
        first = layout.scenes[0][0]
        page = first.pages[0].keyframe
        _require_supported(page)
        self._channels = page.samplesperpixel * len(first.pages)
        self._is_ycbcr = holds_ycbcr_as_rgb(page)
        self._strips: dict[tuple[int, int], np.ndarray] = {}

        tops = [0]
        for scene in layout.scenes[:-1]:
            tops.append((tops[-1] + scene[0].height) // _SCENE_STEP * _SCENE_STEP + _SCENE_STEP)
        if len(tops) > 1:
            self.notes += (f"its {len(tops)} scanned regions are laid one below another, from y = {format_list(tops)}",)
        # For each level that every scene has: each scene's image, and its top in that level's pixels.
        self._parts: list[list[tuple[TiffLevel, int]]] = []
        self.levels = []
        for level in layout.scenes[0]:
            images = [_at_scale(scene, level.downsample) for scene in layout.scenes]
            if all(images):
                parts = [
                    (image, round(top / level.downsample)) for image, top in zip(images, tops, strict=True) if image
                ]
                width, height = max(image.width for image, _ in parts), parts[-1][1] + parts[-1][0].height
                self._parts.append(parts)
                self.levels.append(Level(width, height, level.downsample))

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        region = np.full((height, width, self._channels), 255, np.uint8)
        previous, self._strips = self._strips, {}
        for image, top in self._parts[level]:
            start, stop = max(top - y, 0), min(top + image.height - y, height)
            if start < stop and x < image.width:
                self._fill(region[start:stop, : image.width - x], image, x, y + start - top, previous)
        return region if self._channels == 3 else flatten(Image.fromarray(region))

    def _fill(
        self, region: np.ndarray, image: TiffLevel, x: int, y: int, strips: dict[tuple[int, int], np.ndarray]
    ) -> None:
        """Decode the part of an image whose corner is at x, y into `region`. `strips` are those of the last read."""
        frame, (height, width) = image.pages[0].keyframe, region.shape[:2]
        step_y = frame.tilelength or frame.rowsperstrip
        step_x = frame.tilewidth or frame.imagewidth
        across, down = math.ceil(frame.imagewidth / step_x), math.ceil(frame.imagelength / step_y)
        # Channels lie together in one plane, or in a plane each: of one page, or of a page each.
        planes = list(itertools.product(image.pages, range(frame.shaped[0])))
        rows = range(y // step_y, (y + height - 1) // step_y + 1)
        columns = range(x // step_x, (x + width - 1) // step_x + 1)
        for (channel, (page, plane)), row, column in itertools.product(enumerate(planes), rows, columns):
            index = (plane * down + row) * across + column
            if page.databytecounts[index]:
                key = (page.offset, index)
                segment = strips[key] if key in strips else self._decode(page, index)
                if not frame.is_tiled:  # A strip spans the image, so the next region needs it too.
                    self._strips[key] = segment
                top, left = row * step_y - y, column * step_x - x
                part = segment[max(-top, 0) : height - top, max(-left, 0) : width - left]
                tall, wide, deep = part.shape
                region[max(top, 0) :, max(left, 0) :, channel:][:tall, :wide, :deep] = part

    def _decode(self, page: Any, index: int) -> np.ndarray:
        self._tiff.filehandle.seek(page.dataoffsets[index])
        data = self._tiff.filehandle.read(page.databytecounts[index])
        tables = page.jpegtables
        try:
            if page.keyframe.compression == tifffile.COMPRESSION.JPEG:
                if self._is_ycbcr:
                    return simplejpeg.decode_jpeg(whole_jpeg(data, tables), strict=True)
                # imagecodecs fills a damaged JPEG with junk and says nothing; simplejpeg raises.
                whole = whole_jpeg(data, tables)
                simplejpeg.decode_jpeg(whole, colorspace="GRAY", min_height=1, min_width=1, strict=True)
            return page.keyframe.decode(data, index, jpegtables=tables)[0][0]
        except (ValueError, RuntimeError) as error:
            raise DamagedPixels(str(error)) from error

    def close(self) -> None:
        self._tiff.close()
