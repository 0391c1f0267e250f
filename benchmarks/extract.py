"""Whole-process extraction beside LazySlide and a plain loop, and beside the model alone."""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import PEERS, PULMO, TUNED_ALLOCATOR, peer_python, print_row, slide_folder, timed
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.features.shard import read_shard

ARRAYS = """
import pathlib, sys, pulmo_ray
for slide in pathlib.Path(sys.argv[1]).glob("*.svs"):
    for tiles, _ in pulmo_ray.iter_tiles(slide):
        pulmo_ray.embed(tiles, sys.argv[2], device="cpu")
"""


def model_alone(name: str) -> float:
    """Tiles a second of the tuned model on one thread, with nothing to read or write."""
    from pulmo_ray.base.devices import prepare_process
    from pulmo_ray.encoders.embedder import Embedder

    prepare_process(1)
    embed = Embedder(resolve_encoders([name])[0], "cpu")
    tiles = np.random.default_rng(0).integers(0, 256, (64, 224, 224, 3), np.uint8)
    embed(tiles)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < 8:
        count += len(embed(tiles))
    return count / (time.perf_counter() - started)


def pulmo(slides: Path, encoder: str, store: Path, *flags: str) -> tuple[int, float, float]:
    """Tiles, seconds, and tiles a second between the first shard and the last."""
    command = [*PULMO, "extract", slides, "--encoder", encoder, "--out", store]
    seconds, _ = timed([*command, "--device", "cpu", *flags])
    tiles = pd.read_csv(store / "slides.csv", dtype={"slide_id": str}).set_index("slide_id")["tiles"]
    ends = sorted((path.stat().st_mtime, tiles[path.stem]) for path in store.glob("features/*/*.parquet"))
    steady = sum(count for _, count in ends[1:]) / (ends[-1][0] - ends[0][0]) if len(ends) > 1 else float("nan")
    return int(tiles.sum()), seconds, steady


def worst_cosine(store: Path, reference: Path) -> float:
    worst = 1.0
    for path in store.glob("features/*/*.parquet"):
        ours, theirs = read_shard(str(path)).embeddings.astype(float), np.load(reference / f"{path.stem}.npy")
        norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs.astype(float), axis=1)
        worst = min(worst, ((ours * theirs).sum(axis=1) / norms).min())
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=Path, help="a folder of .svs files; default: generated")
    parser.add_argument("--encoder", default="resnet50", help="resnet50, or timm:<a ViT>")
    args = parser.parse_args()
    slides, lazyslide = slide_folder(args.slides), peer_python("lazyslide", "lazyslide==0.13.*")
    resolve_encoders([args.encoder])  # No one is timed downloading.

    with tempfile.TemporaryDirectory() as scratch:
        default, exact, plain, lazy = (Path(scratch, name) for name in ("default", "exact", "plain", "lazy"))
        plain.mkdir()
        lazy.mkdir()
        print_row(args.encoder, "Tiles", "Seconds", "Tiles/s", "pulmo is faster by", "With --precision fp32")
        tiles, seconds, steady = pulmo(slides, args.encoder, default)
        print_row("pulmo", tiles, seconds, tiles / seconds, "", "")
        _, exact_seconds, _ = pulmo(slides, args.encoder, exact, "--precision", "fp32")
        print_row("pulmo --precision fp32", tiles, exact_seconds, tiles / exact_seconds, "", "")
        peers = {
            "Plain loop, allocator tuned": (
                [sys.executable, PEERS / "plain_extract.py", slides, args.encoder, plain, default],
                TUNED_ALLOCATOR,
            ),
            "LazySlide as shipped": ([lazyslide, PEERS / "lazyslide_extract.py", slides, args.encoder, lazy], {}),
        }
        for name, (command, environment) in peers.items():
            taken, count = timed(command, **environment)
            rate = int(count) / taken
            print_row(name, count, taken, rate, tiles / seconds / rate, tiles / exact_seconds / rate)
        taken = timed([sys.executable, "-c", ARRAYS, slides, args.encoder])[0]
        print_row("pulmo's array API", tiles, taken, tiles / taken, taken / seconds, "")
        cores = len(os.sched_getaffinity(0))
        with ProcessPoolExecutor(cores) as pool:
            limit = sum(pool.map(model_alone, [args.encoder] * cores))
        print(f"Steady state: {steady:.1f} tiles/s, {steady / limit:.0%} of the model alone ({limit:.1f}).")
        cosines = worst_cosine(default, plain), worst_cosine(exact, plain)
        print("Worst cosine with the plain loop: {:.5f}, and {:.7f} with --precision fp32.".format(*cosines))


if __name__ == "__main__":
    main()
