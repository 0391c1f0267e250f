"""The viewer on a slide 100,000 px wide, beside openslide-python's Deep Zoom. It needs Chromium."""

import http.client
import io
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import openslide
from openslide.deepzoom import DeepZoomGenerator

import pulmo_ray
from benchmarks.archive import huge_slide
from benchmarks.common import print_row
from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.features.shard import Shard, write_shard
from pulmo_ray.features.store import Store
from pulmo_ray.viewer.deep_zoom import QUALITY
from tests.browsing import chromium_page, served, shown
from tests.support import toy_cohort

EACH = 60


def tile_times(slide: Path, link: str) -> None:
    """Time tiles of tissue at the six finest zooms, one at a time. Only pulmo's go through HTTP."""
    theirs, rng = DeepZoomGenerator(openslide.OpenSlide(slide), 256, 0), np.random.default_rng(0)
    address, token = urlsplit(link), link.rpartition("=")[2]
    connection = http.client.HTTPConnection(address.netloc)
    seconds: dict[str, list[float]] = {"pulmo": [], "Deep Zoom": []}
    for level in range(theirs.level_count - 6, theirs.level_count):
        for column, row in (rng.uniform(0.3, 0.7, (EACH, 2)) * theirs.level_tiles[level]).astype(int).tolist():
            started = time.perf_counter()
            connection.request("GET", f"/{token}/tiles/{level}/{column}/{row}.jpg?slide={slide.stem}")
            assert connection.getresponse().read().startswith(b"\xff\xd8")
            between = time.perf_counter()
            theirs.get_tile(level, (column, row)).save(io.BytesIO(), "JPEG", quality=QUALITY)
            seconds["pulmo"].append(between - started)
            seconds["Deep Zoom"].append(time.perf_counter() - between)
    for name, own in seconds.items():
        print_row(name, f"{len(own) / sum(own):.0f} tiles/s", f"median {1000 * statistics.median(own):.1f} ms")


def predicted_huge_bag(root: Path) -> Path:
    """Predict a bag of 100,000 tiles of 1,024 features with five folds of the default aggregator."""
    store, labels = toy_cohort(root, width=1024)
    pulmo_ray.train(store, labels=labels, target="label", out=root / "run")
    corners = 256 * np.argwhere(np.ones((250, 400)))[:, ::-1]
    tiles = np.random.default_rng(0).standard_normal((len(corners), 1024), np.float32).astype(np.float16)
    info = ShardInfo(slide_id="a", fingerprint="", recipe=Recipe(encoder="toy"), tiles=len(tiles), tile_px=256, mpp=0.5)
    write_shard(Store(str(root / "new")).shard_url("toy", "a"), Shard(info, tiles, corners, None))
    pulmo_ray.export_features(root / "new", out=root / "files")
    pulmo_ray.import_features(root / "files", encoder="toy", out=root / "imported")
    pulmo_ray.predict(root / "imported", model=root / "run", assume_recipe=True, out=root / "predicted")
    return root / "predicted"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chromium_page() as page:
        huge_slide(slide := Path(scratch, "huge.svs"))
        started = time.perf_counter()
        with served("view", slide) as server:
            print_row("The address is printed after", f"{(printed := time.perf_counter()) - started:.2f} s")
            page.goto(server.links[0])
            shown(page)
            print_row("The first picture, after that", f"{time.perf_counter() - printed:.2f} s")
            page.goto("about:blank")
            tile_times(slide, server.links[0])
        with served("view", predicted_huge_bag(Path(scratch))) as server:
            for when in ("at once", "again"):
                page.goto("about:blank")
                started = time.perf_counter()
                page.goto(server.links[0])
                page.wait_for_selector("#show-attention")
                print_row(f"A map of 100,000 tiles, opened {when}", f"{time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
