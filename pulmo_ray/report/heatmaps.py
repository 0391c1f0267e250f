"""Where a model looked: an overlay, a sheet of the top tiles, and tiles for QuPath.

All are drawn with Pillow, which takes milliseconds where a figure would take a second.
"""

import io
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from contourpy import contour_generator
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from scipy import ndimage

from pulmo_ray.base.records import ShardInfo

TOP_TILES, TOP_TILE_PX, _SHEET_COLUMNS = 8, 160, 4
_PX_PER_TILE, _LEAST_PX, _MOST_PX, _LEGEND_PX, _BAR_PX, _BLEND = 32, 512, 2048, 44, 160, 0.5
JET = (255 * np.clip(1.5 - np.abs(4 * np.linspace(0, 1, 256)[:, None] - [3, 2, 1]), 0, 1)).astype(np.uint8)
_FONT = ImageFont.load_default(13)


@dataclass(frozen=True)
class Frame:
    """The part of level 0 that a picture of `size` shows: the scanned bounds, as in QuPath."""

    left: int
    top: int
    width: int
    height: int
    size: tuple[int, int]

    @classmethod
    def of(cls, info: ShardInfo, corners: np.ndarray) -> "Frame":
        assert info.tile_px
        right, bottom = (corners.max(axis=0) + info.tile_px).tolist()
        left, top, width, height = info.bounds or (0, 0, info.width or right, info.height or bottom)
        longest = max(width, height)
        scale = min(max(_PX_PER_TILE * longest / info.tile_px, _LEAST_PX), _MOST_PX) / longest
        return cls(left, top, width, height, (max(round(width * scale), 1), max(round(height * scale), 1)))

    @property
    def step(self) -> float:
        """Level-0 pixels to one of the picture's."""
        return max(self.width, self.height) / max(self.size)

    def cut_from(self, overview: np.ndarray, slide_size: tuple[int, int]) -> Image.Image:
        """Cut the frame from an overview of the whole of level 0."""
        extent = np.array(overview.shape[1::-1] * 2)
        box = (
            np.array([self.left, self.top, self.left + self.width, self.top + self.height]) * extent / (slide_size * 2)
        )
        return Image.fromarray(overview).resize(self.size, Image.Resampling.BILINEAR, tuple(box.clip(0, extent)))


def scaled(attention: np.ndarray) -> np.ndarray:
    """Scale attention from 0 to 1. Where all tiles are equal, each is a half."""
    spread = np.ptp(attention)
    return (attention - attention.min()) / spread if spread > 0 else np.full(len(attention), 0.5)


class Canvas:
    """One slide's picture, on which any number of models' scores can be laid."""

    def __init__(self, info: ShardInfo, corners: np.ndarray, frame: Frame, backdrop: Image.Image | None) -> None:
        assert info.tile_px
        self._info, self._corners, self._frame = info, corners, frame
        self._backdrop = backdrop or Image.new("RGB", frame.size, "white")
        per_px = np.array(frame.size) / (frame.width, frame.height)
        starts = np.round((corners - (frame.left, frame.top)) * per_px).astype(int)
        stops = np.round((corners + info.tile_px - (frame.left, frame.top)) * per_px).astype(int)
        self._tile_at = np.full(frame.size[::-1], -1, np.int32)
        for row, (x, y, right, bottom) in enumerate(np.c_[starts, np.maximum(stops, starts + 1)].clip(0).tolist()):
            self._tile_at[y:bottom, x:right] = row
        self._covered = self._tile_at >= 0
        self._window = int(info.tile_px * per_px.mean()) | 1
        self._weight = np.maximum(ndimage.uniform_filter(self._covered.astype(np.float32), self._window), 1e-6)

    def overlay(self, scores: np.ndarray) -> Image.Image:
        # A mean over a window of one tile interpolates bilinearly between tile centres, on any layout of tiles.
        smooth = ndimage.uniform_filter(np.r_[scores, 0].astype(np.float32)[self._tile_at], self._window) / self._weight
        heat = Image.fromarray((255 * smooth.clip(0, 1)).round().astype(np.uint8))
        heat.putpalette(JET.tobytes())
        (width, height), opacity = self._frame.size, Image.fromarray(self._covered * np.uint8(255 * _BLEND))
        picture = Image.new("RGB", (max(width, 3 * _BAR_PX), height + _LEGEND_PX), "white")
        picture.paste(Image.composite(heat.convert("RGB"), self._backdrop, opacity))
        self._legend(picture)
        return picture

    def _legend(self, picture: Image.Image) -> None:
        draw, top = ImageDraw.Draw(picture), self._frame.size[1] + 8
        picture.paste(Image.fromarray(JET[None]).resize((_BAR_PX, 12)), (10, top))
        for share, text, anchor in [(0, "0", "la"), (0.5, "attention", "ma"), (1, "1", "ra")]:
            draw.text((10 + share * _BAR_PX, top + 15), text, "black", _FONT, anchor)
        if self._info.mpp:
            mm_per_px = self._info.mpp * self._frame.step / 1000
            unit = 10.0 ** math.floor(math.log10(most := mm_per_px * picture.width / 3))
            length, right = max(unit * factor for factor in (1, 2, 5) if unit * factor <= most), picture.width - 10
            draw.rectangle((right - round(length / mm_per_px), top + 4, right - 1, top + 8), "black")
            draw.text((right, top + 15), f"{length:g} mm", "black", _FONT, "ra")

    def png(self, scores: np.ndarray) -> bytes:
        """Draw the heatmap as a PNG.

        Its `pulmo` text gives the frame. The slide is at the top left, with the legend below.
        """
        facts = PngImagePlugin.PngInfo()
        facts.add_text("pulmo", json.dumps(vars(self._frame)))
        self.overlay(scores).save(buffer := io.BytesIO(), "PNG", pnginfo=facts, compress_level=1)
        return buffer.getvalue()

    def geojson(self, scores: np.ndarray, tumour: np.ndarray | None = None) -> bytes:
        """Describe every tile for QuPath, whose origin is the corner of the bounds."""
        side, colours = self._info.tile_px or 0, JET[(255 * scores).round().astype(int)].tolist()
        corners = (self._corners - (self._frame.left, self._frame.top)).tolist()
        more = [""] * len(scores) if tumour is None else [f',"tumour":{value:.4g}' for value in tumour]
        return _feature_collection(
            '{"type":"Feature","geometry":{"type":"Polygon","coordinates":'
            f"[[[{x},{y}],[{x + side},{y}],[{x + side},{y + side}],[{x},{y + side}],[{x},{y}]]]}},"
            f'"properties":{{"objectType":"tile","color":{colour},"measurements":{{"attention":{score:.7g}{own}}}}}}}'
            for (x, y), score, colour, own in zip(corners, scores.tolist(), colours, more, strict=True)
        )

    def outlines(self, rows: np.ndarray, number: np.ndarray, length: np.ndarray) -> bytes:
        """Outline foci as QuPath's annotations, the largest first. Tile `rows[i]` is of focus `number[i]`."""
        corners, features = self._corners[rows] - (self._frame.left, self._frame.top), []
        for focus in np.argsort(-length, kind="stable"):
            own = corners[number == focus]
            sizes = {"tiles": len(own)}
            if self._info.tile_um:
                sizes["focus_mm"] = round(length[focus] * self._info.tile_um / 1000, 3)
            geometry = {"type": "MultiPolygon", "coordinates": polygons_of(own, self._info.tile_px or 1)}
            kind = {"name": "Tumor", "color": [200, 0, 0]}
            properties = {"objectType": "annotation", "classification": kind, "measurements": sizes}
            features.append(json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))
        return _feature_collection(features)


def _feature_collection(features: Iterable[str]) -> bytes:
    return ('{"type":"FeatureCollection","features":[\n' + ",\n".join(features) + "\n]}\n").encode()


def polygons_of(corners: np.ndarray, side: int) -> list[list[list[list[int]]]]:
    """Trace the edge of a set of tiles. Each polygon is its outer ring and then its holes."""
    origin = corners.min(axis=0)
    cells = ((corners - origin) / side).round().astype(int) + 1
    filled = np.zeros(cells.max(axis=0)[::-1] + 2)
    filled[cells[:, 1], cells[:, 0]] = 1
    # Each cell is sampled a pixel within its two sides, so that the contour follows the tiles' own edges.
    x, y = (
        start + ((np.arange(count) - 1)[:, None] * side + [1, side - 1]).ravel()
        for start, count in zip(origin, filled.shape[::-1], strict=True)
    )
    found = contour_generator(x, y, filled.repeat(2, 0).repeat(2, 1), fill_type="OuterOffset").filled(0.5, 2)
    return [
        [ring.round().astype(int).tolist() for ring in np.split(points, offsets[1:-1])]
        for points, offsets in zip(*found, strict=True)
    ]


def jpeg(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()


def tile_sheet(tiles: Sequence[np.ndarray], scores: np.ndarray, corners: np.ndarray) -> bytes:
    """A JPEG of the tiles, each above its score and its level-0 corner."""
    across, down = TOP_TILE_PX + 4, TOP_TILE_PX + 22
    sheet = Image.new("RGB", (across * _SHEET_COLUMNS, down * math.ceil(len(tiles) / _SHEET_COLUMNS)), "white")
    for place, (tile, score, (x, y)) in enumerate(zip(tiles, scores, corners, strict=True)):
        left, top = place % _SHEET_COLUMNS * across, place // _SHEET_COLUMNS * down
        sheet.paste(Image.fromarray(tile), (left, top))
        ImageDraw.Draw(sheet).text((left, top + TOP_TILE_PX + 2), f"{score:.2f} at {x}, {y}", "black", _FONT)
    return jpeg(sheet)
