"""Check a file's structure, and choose its reader."""

import math
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import openslide
import tifffile

from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.names import PICTURE_SUFFIXES
from pulmo_ray.slides.cucim_reader import CucimReader
from pulmo_ray.slides.openslide_reader import PLUG_INS, OpenSlideReader, open_plug_in
from pulmo_ray.slides.picture_reader import PictureReader
from pulmo_ray.slides.slide import Slide, require_sane_size
from pulmo_ray.slides.tiff_reader import TiffReader


def open_slide(path: str) -> Slide:
    """Open a local slide, or raise a SlideError that says why not."""
    suffix = os.path.splitext(path)[1].lower()
    try:
        if os.path.getsize(path) == 0:
            raise SlideError("the file is empty (0 bytes). Copy it again")
        slide = _open(path, suffix)
    except (FileNotFoundError, PermissionError) as error:
        raise SlideError(f"cannot open the file: {error.strerror}") from error
    except (openslide.OpenSlideError, OSError, ValueError, struct.error) as error:
        raise SlideError(f"not a readable slide (damaged, truncated or of another format): {error}") from error
    require_sane_size(*slide.size)
    return slide


def _open(path: str, suffix: str) -> Slide:
    if suffix in PLUG_INS:
        return open_plug_in(path, suffix)
    if suffix in PICTURE_SUFFIXES:
        return PictureReader(path)
    if suffix not in (".svs", ".tif", ".tiff", ".btf"):
        return OpenSlideReader(path)
    with tifffile.TiffFile(path) as tiff:
        _require_whole(tiff)
        # OpenSlide sees neither the pyramid nor the scale of an OME-TIFF.
        is_plain = tiff.is_ome or not tiff.pages.first.is_tiled or tiff.pages.first.samplesperpixel < 3
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None or (vendor == "generic-tiff" and is_plain):
        return TiffReader(path)
    try:
        return CucimReader(path)
    except openslide.OpenSlideError:
        if vendor != "generic-tiff":
            raise
        return TiffReader(path)  # It has more codecs.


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
