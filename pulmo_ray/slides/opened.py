"""A source made ready to tile: staged, opened, scaled and masked. Every verb reads slides through this."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property

import numpy as np

from pulmo_ray.base.errors import CacheError, InputError, OutageError, SlideError
from pulmo_ray.base.records import TissueSettings
from pulmo_ray.slides.formats import open_slide, require_one_series
from pulmo_ray.slides.grid import TileGrid, lay_grid
from pulmo_ray.slides.overview import Overview, read_overview
from pulmo_ray.slides.scale import resolve_mpp
from pulmo_ray.slides.slide import Slide
from pulmo_ray.slides.sources import Source
from pulmo_ray.slides.staging import fingerprint, staged, staged_mask
from pulmo_ray.slides.tissue import find_tissue
from pulmo_ray.slides.user_mask import read_mask


class OpenedSlide:
    """An open slide with its scale, overview and masks. Each costly step runs when it is first asked for, and once."""

    def __init__(
        self, source: Source, slide: Slide, paths: list[str], mask: str | None, settings: TissueSettings
    ) -> None:
        self.source, self.slide, self.settings = source, slide, settings
        self._paths, self._mask_path = paths, mask

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._paths)

    @cached_property
    def mask_fingerprint(self) -> str | None:
        if not self._mask_path:
            return None
        origin = "" if self.source.mask_origin == "auto" else f" from {self.source.mask_origin}"
        return fingerprint([self._mask_path]) + origin

    @cached_property
    def scale(self) -> tuple[float, str]:
        """µm per pixel, and where that came from."""
        return resolve_mpp(self.slide, self.source.mpp, self.source.fallback_mpp)

    @cached_property
    def overview(self) -> Overview:
        return read_overview(self.slide, self.scale[0])

    @cached_property
    def masks(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Tissue, and ink if it was looked for."""
        if not self._mask_path:
            return find_tissue(self.overview, self.settings)
        mask = read_mask(self._mask_path, self.slide, self.scale[0], self.source.mask_origin, self._found_tissue)
        return mask, None

    def _found_tissue(self) -> np.ndarray:
        return find_tissue(self.overview, self.settings)[0]

    def use(self, settings: TissueSettings) -> None:
        if settings != self.settings:
            self.settings = settings
            vars(self).pop("masks", None)

    def grid(self, tile_px: int, level: int) -> TileGrid:
        return lay_grid(self.slide, self.masks[0], tile_px, level, self.settings.min_tissue)

    def why_empty(self, tile_px: int) -> str:
        if min(self.slide.size) < tile_px:
            return f"the image is smaller than one tile of {tile_px} px"
        return "too little tissue to fill a tile" if self.masks[0].any() else "no tissue found"


@contextmanager
def opened(source: Source, settings: TissueSettings, cache_gb: float) -> Iterator[OpenedSlide]:
    """Open a source. Whatever goes wrong with this slide, here or in the caller's block, comes out as a SlideError."""
    if not source.files:
        raise SlideError(f"no such file: {source.url}")
    try:
        with (
            staged(source.files, cache_gb) as paths,
            staged_mask(source.mask) as mask,
            closing(open_slide(paths[0], source.skip_readers)) as slide,
        ):
            if source.url != source.files[0].url:
                require_one_series(paths)
            yield OpenedSlide(source, slide, paths, mask, settings)
    except (SlideError, OutageError, CacheError):
        raise
    except InputError as error:
        raise SlideError(str(error).rstrip(".")) from error
    except Exception as error:  # Parsers of damaged files raise anything, and the cohort must go on.
        raise SlideError(f"cannot be read: {type(error).__name__}: {error}") from error
