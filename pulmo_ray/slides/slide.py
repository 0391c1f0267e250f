"""What every reader offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pulmo_ray.base.errors import SlideError

MAX_SIDE_PX = 1_000_000


class DamagedPixels(Exception):
    """Part of the requested region cannot be decoded."""


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


class Slide(ABC):
    """An open slide. There is one frame of coordinates: level 0, with its origin where OpenSlide has it."""

    reader: str
    scanner: str
    levels: list[Level]
    # The scanned part as x, y, width and height, where the format records one.
    bounds: tuple[int, int, int, int] | None = None
    # µm per pixel along x and y as the file states them, where they came from, and the objective's power.
    stated_mpp: tuple[float, float] | None = None
    mpp_source: str = "vendor"
    objective: float | None = None
    # What the user should know of how the file was read.
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> tuple[int, int]:
        return self.levels[0].width, self.levels[0].height

    @abstractmethod
    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """RGB uint8 [height, width, 3] of a region within a level, given in that level's pixels."""

    @abstractmethod
    def close(self) -> None: ...

    def coarsest_level(self, downsample: float) -> int:
        """The smallest level that needs no enlarging to give `downsample`. Stated ratios are often a hair over."""
        fitting = [index for index, level in enumerate(self.levels) if level.downsample <= downsample * 1.002]
        return max(fitting, default=0)


def require_sane_size(width: int, height: int) -> None:
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE_PX:
        raise SlideError(f"absurd size: the header claims {width:,} x {height:,} px; the limit is {MAX_SIDE_PX:,}")


def flatten(image: Image.Image, background: str = "#ffffff") -> np.ndarray:
    """RGB pixels, with whatever is transparent showing the background colour."""
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return np.asarray(image.convert("RGB"))
