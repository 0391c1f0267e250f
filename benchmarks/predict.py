"""What predicting costs over extracting, what ten more models cost, the delay under --watch, and a large heatmap."""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from safetensors.torch import save

from benchmarks.common import PULMO, print_row, slide_folder, timed
from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.mil.card import Architecture, write_folder
from pulmo_ray.mil.model import Model
from pulmo_ray.report.heatmaps import Canvas, Frame
from pulmo_ray.tasks.classification import Classification
from tests.support import make_slide, section, shards_of


def heatmap_seconds(tiles: int = 50_000) -> float:
    rng, corners = np.random.default_rng(0), np.argwhere(np.ones((250, tiles // 250))) * 512
    info = ShardInfo(slide_id="a", fingerprint="", recipe=Recipe(encoder="a"), tiles=tiles, tile_px=512, mpp=0.25)
    frame = Frame.of(info, corners)
    backdrop = Image.fromarray(np.tile(section()[512:1024, 512:1024], (4, 4, 1))).crop((0, 0, *frame.size))
    started = time.perf_counter()
    canvas, scores = Canvas(info, corners, frame, backdrop), rng.random(tiles)
    canvas.png(scores), canvas.geojson(scores)
    return time.perf_counter() - started


def watched(root: Path) -> tuple[float, float]:
    """Seconds from a slide's arrival to its answer, and of those the encoders' own, for the second slide."""
    (inbox := root / "inbox").mkdir()
    command = [*PULMO, "predict", inbox, "--model", root / "m0", "--watch", "--out", root / "watched"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as watcher:
        next(line for line in watcher.stdout if line.startswith("Watching"))
        for name, tiles in [("first", 40), ("second", 500)]:
            slide = make_slide(root / f"{name}.svs", tiles=tiles)
            started = time.perf_counter()
            shutil.copy(slide, inbox)
            next(line for line in watcher.stdout if line.startswith(name))
        seconds = time.perf_counter() - started
        watcher.terminate()
    return seconds, pd.read_csv(root / "watched/timings.csv")["encode"].iloc[-1] / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=Path, help="a folder of slides; default: generated")
    slides = slide_folder(parser.parse_args().slides)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        extracting = timed([*PULMO, "extract", slides, "--encoder", "resnet50", "--out", root / "store"])[0]
        shards = shards_of(root / "store").values()
        design = Architecture.of(Classification(("a", "b"), "b"), "abmil", {}, 1024)
        facts = design.model_dump() | {"recipe": next(iter(shards)).info.recipe}
        for number in range(11):
            write_folder(f"{root}/m{number}", [save(Model(design).state_dict()) for _ in range(5)], **facts)
        one, eleven = (
            timed(
                [*PULMO, "predict", slides, *(f"--model={root}/m{n}" for n in range(count)), "--out", root / str(count)]
            )[0]
            for count in (1, 11)
        )
        print_row(f"{len(shards)} slides, {sum(shard.info.tiles for shard in shards):,} tiles", "Seconds", "More")
        print_row("extract", extracting, "")
        print_row("predict, one model of five folds", one, f"{one / extracting - 1:.0%}")
        print_row("predict, eleven", eleven, f"{eleven / one - 1:.0%}")
        print(
            "--watch, 500 tiles: answered in {:.1f} s, of which each of two encoders worked {:.1f} s.".format(
                *watched(root)
            )
        )
    print(f"Heatmap and GeoJSON of 50,000 tiles: {heatmap_seconds():.2f} s.")


if __name__ == "__main__":
    main()
