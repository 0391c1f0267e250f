"""Look at one slide."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.records import Transform
from pulmo_ray.config.slides import CheckConfig
from pulmo_ray.slides.grid import tile_geometry
from pulmo_ray.slides.opened import OpenedSlide, opened
from pulmo_ray.slides.preview import mask_png, previews
from pulmo_ray.slides.quality import measure_colour, measure_focus
from pulmo_ray.slides.sources import Source


@dataclass
class Look:
    """What was found on one slide. `row` is for slides.csv. `pictures` may have a mask, a preview and a thumbnail."""

    source: Source
    row: dict[str, Any]
    pictures: dict[str, bytes] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def look_at(source: Source, config: CheckConfig, skip_readers: int = 0) -> Iterator[Look]:
    look = Look(source, {"status": "ok", "tiles": 0, "reason": ""})
    try:
        with opened(replace(source, skip_readers=skip_readers), config.tissue, config.cache_gb) as slide:
            _fill(look, slide, config)
    except SlideError as error:
        look.row |= {"status": "failed", "reason": str(error)}
    yield look


def _fill(look: Look, opened: OpenedSlide, config: CheckConfig) -> None:
    """Measure a slide step by step, so that what is known before a failure is kept."""
    slide, row = opened.slide, look.row
    row |= {"reader": slide.reader, "scanner": slide.scanner, "width": slide.size[0], "height": slide.size[1]}
    row["fingerprint"] = opened.fingerprint
    mpp, row["mpp_source"] = opened.scale
    row["mpp"] = mpp
    tissue, ink = opened.masks
    row["tissue"] = tissue.mean()
    row["tissue_mm2"] = tissue.mean() * slide.size[0] * slide.size[1] * mpp**2 / 1e6
    row["ink"] = None if ink is None else ink.sum() / max((ink | tissue).sum(), 1)
    row |= measure_colour(opened.overview.pixels, tissue)
    look.notes = slide.notes
    look.pictures["mask"] = mask_png(tissue)
    look.pictures["preview"], look.pictures["thumbnail"] = previews(opened.overview.pixels, tissue, ink)
    tile_px, level = tile_geometry(slide, mpp, config.field_of_view(), Transform().resize)
    grid = opened.grid(tile_px, level)
    row |= {"tile_px": tile_px, "tiles": len(grid), "focus": measure_focus(slide, mpp, grid)}
    if not row["tiles"]:
        row |= {"status": "empty", "reason": opened.why_empty(tile_px)}
    elif opened.overview.damaged.any():
        row["reason"] = "part of the image cannot be decoded"
