"""Masks that users bring: a picture of the whole slide, or the GeoJSON of QuPath or TRIDENT."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.picture_reader import open_picture
from pulmo_ray.slides.slide import Slide, flatten

_DRAWN_MPP = 8.0


@dataclass(frozen=True)
class _Area:
    """A polygon's outline and holes, and the properties of its GeoJSON feature."""

    rings: list[Any]
    properties: dict[str, Any]

    @property
    def is_tridents(self) -> bool:
        return "tissue_id" in self.properties

    @property
    def is_ignored(self) -> bool:
        """QuPath ignores a class whose name ends in `*`. But `Region*` is how people outline what to keep."""
        kind = self.properties.get("classification") or ""
        name = kind if isinstance(kind, str) else kind.get("name") or ": ".join(kind.get("names", []))
        return name.endswith("*") and name.casefold() != "region*"


def read_mask(path: str, slide: Slide, mpp: float, origin: str, find_tissue: Callable[[], np.ndarray]) -> np.ndarray:
    """Return a mask [h, w] that covers the slide's level-0 frame.

    A GeoJSON file that only marks areas to ignore takes those from what `find_tissue` gives.
    """
    try:
        if not path.lower().endswith((".geojson", ".json")):
            return _picture(path, slide)
        areas = list(_areas(json.loads(Path(path).read_bytes()), {}))
        kept = [area for area in areas if not area.is_ignored]
        if areas and not kept:
            mask = find_tissue()
        else:
            size = np.maximum(np.round(np.divide(slide.size, max(_DRAWN_MPP / mpp, 1))), 1).astype(int)
            mask = _draw(kept, slide, size, origin)
            if not mask.any():
                raise SlideError(f"none of the mask's {len(kept)} polygons lies on the slide")
        return mask & ~_draw([area for area in areas if area.is_ignored], slide, np.array(mask.shape[::-1]), origin)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SlideError(f"the mask {Path(path).name} cannot be read: {error!r}") from error


def _picture(path: str, slide: Slide) -> np.ndarray:
    with open_picture(path) as image:
        width, height = slide.size
        if abs(image.height - image.width * height / width) > 0.02 * image.height + 1 + height / width:
            raise SlideError(
                f"the mask is {image.width} x {image.height} px, another shape than the slide's {width} x {height}"
            )
        is_painted = image.mode in ("RGB", "RGBA", "LA", "P")
        values = flatten(image, "#000000").max(axis=2) if is_painted else np.asarray(image)
    # Labels (0, 1, 2) are all tissue from 1 up. In a painted mask, dark greys are the noise of brush or JPEG.
    return values > (127 if values.max() == 255 else 0)


def _draw(areas: list[_Area], slide: Slide, size: np.ndarray, origin: str) -> np.ndarray:
    mask = np.zeros(size[::-1], bool)
    for area in areas:
        # QuPath counts from the corner of the scanned bounds, and TRIDENT from that of the slide.
        from_bounds = not area.is_tridents if origin == "auto" else origin == "bounds"
        corner = slide.bounds[:2] if slide.bounds and from_bounds else (0, 0)
        points = [(np.array(ring, float)[:, :2] + corner) * size / slide.size for ring in area.rings]
        low = np.clip(np.floor(points[0].min(axis=0)), 0, size).astype(int)
        high = np.clip(np.ceil(points[0].max(axis=0)), 0, size).astype(int)
        if (high > low).all():
            # Each polygon has its own canvas, so that its holes cannot erase another.
            canvas = Image.new("1", tuple(high - low))
            for index, ring in enumerate(points):
                ImageDraw.Draw(canvas).polygon((ring - low).ravel().tolist(), fill=int(index == 0))
            mask[low[1] : high[1], low[0] : high[0]] |= np.asarray(canvas)
    return mask


def _areas(node: Any, properties: dict[str, Any]) -> Iterator[_Area]:
    if isinstance(node, list):
        for item in node:
            yield from _areas(item, properties)
    elif node is None:
        return
    elif node["type"] == "Polygon":
        yield _Area(node["coordinates"], properties)
    elif node["type"] == "MultiPolygon":
        yield from (_Area(rings, properties) for rings in node["coordinates"])
    else:
        inner = [node.get(key) for key in ("features", "geometries", "geometry")]
        yield from _areas(inner, node.get("properties") or properties)
