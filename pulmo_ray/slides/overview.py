"""The whole slide at a fixed physical scale, read in blocks so that memory does not depend on the pyramid."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.slide import DamagedPixels, Slide

OVERVIEW_MPP = 16.0
_BLOCK_PX = 4096
_MAX_FAILED_READS = 3000


@dataclass(frozen=True)
class Overview:
    """A slide at low magnification.

    `pixels` [h, w, 3] covers the level-0 frame exactly. `damaged` [h, w] is where no level could be decoded.
    """

    pixels: np.ndarray
    damaged: np.ndarray
    mpp: float


def read_overview(slide: Slide, mpp: float, step: float | None = None) -> Overview:
    """Read a slide's overview.

    `step` is the level-0 pixels to each of its own, where that is not to follow from the scale.
    """
    step = max(step or OVERVIEW_MPP / mpp, 1)
    width, height = (max(round(side / step), 1) for side in slide.size)
    overview = Overview(np.full((height, width, 3), 255, np.uint8), np.zeros((height, width), bool), mpp * step)
    x, y, across, down = slide.bounds or (0, 0, *slide.size)
    per_x, per_y = width / slide.size[0], height / slide.size[1]
    left, top = max(int(x * per_x), 0), max(int(y * per_y), 0)
    right, bottom = min(math.ceil((x + across) * per_x), width), min(math.ceil((y + down) * per_y), height)

    pending = [(slide.coarsest_level(step), left, top, right, bottom)]
    failures = 0
    while pending:
        level, left, top, right, bottom = pending.pop()
        longest = max(right - left, bottom - top)
        if longest == 1 or longest * step / slide.levels[level].downsample <= _BLOCK_PX:
            try:
                overview.pixels[top:bottom, left:right] = _reduce(slide, level, (left, top, right, bottom), overview)
                continue
            except DamagedPixels as error:
                if (failures := failures + 1) > _MAX_FAILED_READS:
                    raise SlideError(f"too damaged to find tissue in: {error}") from error
                if level > 0 and longest <= 64:  # A finer level may be whole here.
                    pending.append((level - 1, left, top, right, bottom))
                    continue
                if longest == 1:
                    overview.damaged[top, left] = True
                    continue
        if right - left == longest:
            middle = (left + right) // 2
            pending += [(level, middle, top, right, bottom), (level, left, top, middle, bottom)]
        else:
            middle = (top + bottom) // 2
            pending += [(level, left, middle, right, bottom), (level, left, top, right, middle)]
    return overview


def _reduce(slide: Slide, level: int, box: tuple[int, int, int, int], overview: Overview) -> np.ndarray:
    """The mean colours of a box of overview pixels."""
    source, (height, width) = slide.levels[level], overview.damaged.shape
    left, right = (edge * source.width / width for edge in box[0::2])
    top, bottom = (edge * source.height / height for edge in box[1::2])
    x, y = int(left), int(top)
    image = Image.fromarray(slide.read(level, x, y, math.ceil(right) - x, math.ceil(bottom) - y))
    size = (box[2] - box[0], box[3] - box[1])
    return np.asarray(image.resize(size, Image.Resampling.BOX, (left - x, top - y, right - x, bottom - y)))
