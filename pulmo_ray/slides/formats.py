"""Check a file's structure, and choose its reader."""

import math
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import openslide
import tifffile

from pulmo_ray.base.errors import CRASHED, SlideError
from pulmo_ray.base.names import PICTURE_SUFFIXES, UNSUPPORTED_SUFFIXES
from pulmo_ray.slides.cucim_reader import CucimReader
from pulmo_ray.slides.openslide_reader import PLUG_INS, OpenSlideReader, open_plug_in
from pulmo_ray.slides.picture_reader import PictureReader
from pulmo_ray.slides.slide import Slide, require_sane_size
from pulmo_ray.slides.tiff_layout import holds_ycbcr_as_rgb, read_layout
from pulmo_ray.slides.tiff_reader import TiffReader

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# These are TIFF files that only OpenSlide can make sense of.
_VENDOR_TIFFS = (".ndpi", ".scn", ".bif", ".avs")
_CONVERT = "Convert it to a pyramidal OME-TIFF, for instance with QuPath or Bio-Formats"
Reader = Callable[[str], Slide]


def open_slide(path: str, skip_readers: int = 0) -> Slide:
    """Open a local slide, or raise a SlideError that says why not.

    A file's readers are tried in turn, after the first `skip_readers`, which have crashed on it.
    """
    try:
        if os.path.getsize(path) == 0:
            raise SlideError("the file is empty (0 bytes). Copy it again")
        if not (readers := _readers(path)[skip_readers:]):
            raise SlideError(CRASHED)
        slide = _first_to_open(path, readers)
    except (FileNotFoundError, PermissionError) as error:
        raise SlideError(f"cannot open the file: {error.strerror}") from error
    except (openslide.OpenSlideError, OSError, ValueError, struct.error) as error:
        raise SlideError(_why_unreadable(path, error)) from error
    require_sane_size(*slide.size)
    return slide


def _first_to_open(path: str, readers: Sequence[Reader]) -> Slide:
    for reader in readers[:-1]:
        with suppress(openslide.OpenSlideError):
            return reader(path)
    return readers[-1](path)


def _why_unreadable(path: str, error: Exception) -> str:
    if "Bad direction attribute" in str(error):
        return f"this variant of Ventana's BIF, as from a DP 200, is not supported. {_CONVERT}"
    if isinstance(error, openslide.OpenSlideUnsupportedFormatError):
        suffix = os.path.splitext(path)[1]
        return f"not a readable slide: its content is of no supported format, or of an unsupported variant of {suffix}"
    if isinstance(error, openslide.OpenSlideError):
        return f"not a readable slide. OpenSlide says: {error}"
    return f"not a readable slide (damaged, truncated or of another format): {error}"


def _readers(path: str) -> Sequence[Reader]:
    """List the readers that can take a file, the fastest first."""
    stem, suffix = os.path.splitext(path)
    suffix = suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES:
        raise SlideError(f"the format {suffix} is not supported. {_CONVERT}")
    if suffix == ".mrxs" and not os.path.isdir(stem):
        raise SlideError(f"its folder '{os.path.basename(stem)}', which holds the pixels, is missing. Copy it too")
    if suffix in PLUG_INS:
        return [partial(open_plug_in, suffix=suffix)]
    if suffix in PICTURE_SUFFIXES:
        return [PictureReader]
    with open(path, "rb") as file:
        start = file.read(132)
    if suffix in _VENDOR_TIFFS or not start.startswith(_TIFF_STARTS) or start.endswith(b"DICM"):
        return [OpenSlideReader]
    return _tiff_readers(path)


def _tiff_readers(path: str) -> Sequence[Reader]:
    vendor = openslide.OpenSlide.detect_format(path)
    with tifffile.TiffFile(path) as tiff:
        _require_whole(tiff)
        first = tiff.pages.first
        if vendor not in (None, "generic-tiff", "aperio"):
            return [OpenSlideReader]
        if vendor is None or holds_ycbcr_as_rgb(first):
            return [TiffReader]
        if vendor == "generic-tiff":
            # OpenSlide sees one scene, takes a level's scale from its size, and reads only the resolution tags.
            if tiff.is_ome or tiff.is_imagej or first.samplesperpixel < 3:
                return [TiffReader]
            scenes = read_layout(tiff).scenes
            if len(scenes) > 1 or any(level.is_padded for level in scenes[0]):
                return [TiffReader]
        # cuCIM crashes on tiles that were compressed with a predictor.
        fast = [CucimReader] if first.predictor == tifffile.PREDICTOR.NONE else []
    return [*fast, OpenSlideReader, TiffReader] if vendor == "generic-tiff" else [*fast, OpenSlideReader]


def require_one_series(paths: Sequence[str]) -> None:
    """A folder of DICOM files is taken as one slide; were there more, OpenSlide would show only the first."""
    series = set()
    for path in paths:
        if openslide.OpenSlide.detect_format(path):
            with openslide.OpenSlide(path) as slide:
                series.add(slide.properties.get("dicom.SeriesInstanceUID"))
    if len(series) > 1:
        raise SlideError(
            f"the folder holds {len(series)} DICOM slides. Give each a folder, or name a file of each in a manifest"
        )


def _require_whole(tiff: tifffile.TiffFile) -> None:
    """Refuse a file that is shorter, or an image that is larger, than its own index says."""
    size = tiff.filehandle.size
    truncated = SlideError(f"truncated: the file ends at byte {size:,}, before its data do. Copy it again")
    if not tiff.pages:
        raise truncated
    first = tiff.pages.first
    require_sane_size(first.imagewidth, first.imagelength)
    pages: list[Any] = list(tiff.pages)
    for page in [*pages, *(first.pages or ())]:
        if not page.dataoffsets or np.add(page.dataoffsets, page.databytecounts).max() > size:
            raise truncated
    if len(first.dataoffsets) < math.prod(first.chunked):
        raise SlideError(f"absurd size: the header claims {first.imagewidth:,} x {first.imagelength:,} px, "
                         "more than the file holds")  # fmt: skip
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    following = tiff.filehandle.read(tiff.tiff.offsetsize)
    if len(following) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, following)[0] >= size:
        raise truncated
