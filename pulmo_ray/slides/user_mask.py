"""Masks that users bring: a picture of the whole slide, or QuPath's GeoJSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from pulmo_ray.base.errors import SlideError
from pulmo_ray.slides.picture_reader import open_picture
from pulmo_ray.slides.slide import Slide, flatten

_DRAWN_MPP = 8.0


def read_mask(path: str, slide: Slide, mpp: float) -> np.ndarray:
    """A mask [h, w] that covers the slide's level-0 frame."""
    try:
        if path.lower().endswith((".geojson", ".json")):
            return _draw(json.loads(Path(path).read_bytes()), slide, max(_DRAWN_MPP / mpp, 1))
        return _picture(path, slide)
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


def _draw(document: Any, slide: Slide, step: float) -> np.ndarray:
    size = np.maximum(np.round(np.divide(slide.size, step)), 1).astype(int)
    # QuPath's origin is the corner of the scanned bounds.
    origin = slide.bounds[:2] if slide.bounds else (0, 0)
    mask = np.zeros(size[::-1], bool)
    polygons = list(_polygons(document))
    for rings in polygons:
        points = [(np.array(ring, float)[:, :2] + origin) * size / slide.size for ring in rings]
        low = np.clip(np.floor(points[0].min(axis=0)), 0, size).astype(int)
        high = np.clip(np.ceil(points[0].max(axis=0)), 0, size).astype(int)
        if (high > low).all():
            # Each polygon has its own canvas, so that its holes cannot erase another.
            canvas = Image.new("1", tuple(high - low))
            for index, ring in enumerate(points):
                ImageDraw.Draw(canvas).polygon((ring - low).ravel().tolist(), fill=int(index == 0))
            mask[low[1] : high[1], low[0] : high[0]] |= np.asarray(canvas)
    if not mask.any():
        raise SlideError(f"none of the mask's {len(polygons)} polygons lies on the slide")
    return mask


def _polygons(node: Any) -> Iterator[list[Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _polygons(item)
    elif node is None:
        return
    elif node["type"] == "Polygon":
        yield node["coordinates"]
    elif node["type"] == "MultiPolygon":
        yield from node["coordinates"]
    else:
        yield from _polygons([node.get(key) for key in ("features", "geometries", "geometry")])
