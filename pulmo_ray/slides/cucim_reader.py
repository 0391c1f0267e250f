"""cuCIM for the pixels of SVS and tiled TIFF, with OpenSlide for the metadata and as the judge of damage."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import tifffile

from pulmo_ray.base.native_output import capture_native_output
from pulmo_ray.slides.openslide_reader import OpenSlideReader
from pulmo_ray.slides.slide import DamagedPixels

# Otherwise cuCIM's GPU storage library leaves a cufile.log in the working folder.
os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)


def _overhear(call: Callable[[], Any]) -> tuple[Any, bytes]:
    """The result of `call` (None if it raises), and whatever native code printed meanwhile.

    cuCIM returns junk for a damaged JPEG tile without raising. The only sign is a message on stdout.
    """
    result = None
    with capture_native_output() as heard, suppress(RuntimeError, ValueError):
        result = call()
    return result, bytes(heard)


def _coding(page: Any) -> tuple[Any, ...]:
    return page.compression, page.photometric, page.samplesperpixel, page.bitspersample, page.predictor


class CucimReader(OpenSlideReader):
    """The fast reader. Any file, level or region that cuCIM does not decode cleanly goes to OpenSlide."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        # Per level: cuCIM's own index and downsample, the stored tiles' height and width, and their byte counts.
        self._native: dict[int, tuple[int, float, tuple[int, int], np.ndarray]] = {}
        self._image: Any = None
        if self.vendor in ("aperio", "generic-tiff") and sys.platform == "linux":
            with suppress(ImportError), capture_native_output():  # It complains when there is no GPU.
                from cucim.clara import CuImage

                self._image, _ = _overhear(lambda: CuImage(path))
        if self._image is not None:
            self._match_levels(path)
            if self._agrees_with_openslide():
                self.reader = "cucim"
            else:
                self._native.clear()

    def _match_levels(self, path: str) -> None:
        resolutions = self._image.resolutions
        sizes = list(resolutions["level_dimensions"])
        with tifffile.TiffFile(path) as tiff:
            pages: list[Any] = [page for page in tiff.pages if page.keyframe and page.keyframe.is_tiled]
            for index, level in enumerate(self.levels):
                size = (level.width, level.height)
                alike = [page for page in pages if (page.imagewidth, page.imagelength) == size]
                if len(alike) != 1 or sizes.count(size) != 1:
                    continue
                page, own = alike[0], sizes.index(size)
                if page.shape[2:] == (3,) and _coding(page) == _coding(pages[0]):
                    counts = np.reshape(page.databytecounts, page.chunked[:2])
                    self._native[index] = (own, resolutions["level_downsamples"][own], page.chunks[:2], counts)

    def _agrees_with_openslide(self) -> bool:
        """Compare the two on a rich stored tile: cuCIM has returned black for codecs that it did not know."""
        if 0 not in self._native:
            return False
        _, _, (height, width), counts = self._native[0]
        for richest in np.argsort(counts, axis=None)[::-1][:3]:
            row, column = divmod(int(richest), counts.shape[1])
            x, y = column * width, row * height
            region = (0, x, y, min(width, self.size[0] - x), min(height, self.size[1] - y))
            with suppress(DamagedPixels):
                reference, pixels = super().read(*region), self._decode(*region)
                return pixels is not None and np.abs(pixels.astype(np.int16) - reference).max() <= 2
        return False

    def _decode(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray | None:
        own, downsample, (tile_height, tile_width), counts = self._native[level]
        rows = slice(y // tile_height, (y + height - 1) // tile_height + 1)
        columns = slice(x // tile_width, (x + width - 1) // tile_width + 1)
        if not counts[rows, columns].all():  # Tiles that were never scanned.
            return None
        # cuCIM takes a level-0 corner, divides it and truncates; aim at the middle of the pixel.
        corner = (int((x + 0.5) * downsample), int((y + 0.5) * downsample))
        region, complaint = _overhear(lambda: self._image.read_region(corner, (width, height), own))
        if b"does not end with EOC" in complaint:  # OpenSlide lets a JPEG 2000 tile through with its end missing.
            raise DamagedPixels("a JPEG 2000 tile is cut short")
        return None if complaint or region is None else np.asarray(region)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        pixels = self._decode(level, x, y, width, height) if level in self._native else None
        return super().read(level, x, y, width, height) if pixels is None else pixels

    def close(self) -> None:
        super().close()
        if self._image is not None:
            self._image.close()
