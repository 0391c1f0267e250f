"""Read a generated slide as `extract` does."""

import tempfile
from collections.abc import Iterator

import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.records import Transform
from pulmo_ray.checks.results import Finding, best_seconds, findings_of
from pulmo_ray.config.slides import TilingOptions
from pulmo_ray.slides.generate import paint_slide, write_svs
from pulmo_ray.slides.opened import opened
from pulmo_ray.slides.sources import source_at
from pulmo_ray.slides.tiles import read_tiles

_TILES, _SIDE = 60, 256


def _reading() -> Iterator[tuple[str, bool, str]]:
    painted = paint_slide(np.random.default_rng(0), _TILES, "solid")
    with tempfile.TemporaryDirectory() as folder:
        write_svs(path := storage.join(folder, "generated.svs"), painted, 0.5)
        with opened(source_at(path), TilingOptions().tissue, 1) as found:
            grid = found.grid(_SIDE, 0)
            [batch] = read_tiles(found.slide, grid, [Transform(size=_SIDE, resize=_SIDE)], len(grid))
            taken = best_seconds(lambda: list(read_tiles(found.slide, grid, [Transform()], len(grid))), 2)
    expected = [
        painted[y : y + _SIDE, x : x + _SIDE] for x, y in zip(grid.x[batch.rows], grid.y[batch.rows], strict=True)
    ]
    apart = np.abs(batch.views[0] - np.array(expected, float)).mean()
    facts = f"{len(grid)} of {_TILES} tiles, by {found.slide.reader}; {len(grid) / taken:,.0f} tiles/s on a core"
    yield "reading a slide", len(grid) == _TILES and apart < 8, facts


def check_reading() -> Iterator[Finding]:
    remedy = "Install openslide-bin and cucim again, and check that the temporary folder can be written."
    return findings_of("reading a slide", _reading, remedy)
