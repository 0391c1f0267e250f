"""OpenSlide, and the KFB and SDPC readers that copy its interface."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import openslide

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.slide import DamagedPixels, Level, Slide, flatten

# Suffix: the package that reads it, and its opener.
PLUG_INS = {".kfb": ("kfbslide", "OpenSlide"), ".sdpc": ("opensdpc", "OpenSdpc")}


class OpenSlideReader(Slide):
    def __init__(self, path: str, opener: Callable[[str], Any] = openslide.OpenSlide, name: str = "openslide") -> None:
        self._open = lambda: opener(path)
        self._handle = self._open()
        self.reader = name
        sizes = zip(self._handle.level_dimensions, self._handle.level_downsamples, strict=True)
        self.levels = [Level(width, height, downsample) for (width, height), downsample in sizes]
        self.properties = facts = dict(getattr(self._handle, "properties", {}))
        self.vendor = facts.get("openslide.vendor", name)
        self.scanner = f"{self.vendor} {facts.get('aperio.ScanScope ID') or facts.get('tiff.Model', '')}".strip()
        self._background = "#" + facts.get("openslide.background-color", "ffffff")
        if "openslide.bounds-x" in facts:
            x, y, width, height = (int(facts[f"openslide.bounds-{key}"]) for key in ("x", "y", "width", "height"))
            self.bounds = (x, y, width, height)
        if "openslide.objective-power" in facts:
            self.objective = float(facts["openslide.objective-power"])
        if "openslide.mpp-x" in facts:
            along_x = facts["openslide.mpp-x"]
            self.stated_mpp = (float(along_x), float(facts.get("openslide.mpp-y", along_x)))
            self.mpp_source = "tiff" if self.vendor == "generic-tiff" else "vendor"
        elif name == "opensdpc":
            self.stated_mpp = (self._handle.sdpc.contents.picHead.contents.ruler,) * 2

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        downsample = self.levels[level].downsample
        corner = (math.ceil(x * downsample), math.ceil(y * downsample))
        try:
            image = self._handle.read_region(corner, level, (width, height))
        except MemoryError:
            raise
        except Exception as error:  # The plug-ins have errors of their own.
            # After one error an OpenSlide handle fails every read.
            self._handle.close()
            self._handle = self._open()
            raise DamagedPixels(str(error)) from error
        return flatten(image, self._background)

    def close(self) -> None:
        self._handle.close()


def open_plug_in(path: str, suffix: str) -> OpenSlideReader:
    package, opener = PLUG_INS[suffix]
    try:
        module = importlib.import_module(package)
    except (ImportError, OSError, RuntimeError) as error:
        raise SlideError(f"{suffix} files need the package {package}, which does not load ({error})") from error
    return OpenSlideReader(path, getattr(module, opener), package)
