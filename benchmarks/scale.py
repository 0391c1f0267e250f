"""What a cluster is sized by: the wait on 40,000 slides, the cost of each of 2,000, and the tiles that a core feeds.

The encoder is a one-block ViT, so that all but the encoding shows.
"""

import argparse
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.archive import linked
from benchmarks.common import PULMO, print_row, slide_folder
from pulmo_ray.base.executor import Job
from pulmo_ray.config.slides import ExtractConfig
from pulmo_ray.encoders.resolve import recipe_of, resolve_encoders
from pulmo_ray.features.ledger import Ledger
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.extract.extraction import MESSAGE_TILES
from pulmo_ray.pipelines.extract.plan import divide, plan_jobs
from pulmo_ray.pipelines.extract.workers import Message, read_job
from pulmo_ray.pipelines.runtime.resources import Layout
from pulmo_ray.pipelines.runtime.session import ray_session
from pulmo_ray.pipelines.runtime.stream import stream
from pulmo_ray.slides.sources import find_slides, require_distinct
from tests.support import make_slide, save_timm_folder


def planned(config: ExtractConfig) -> tuple[list[Job], Ledger]:
    sources, ledger = (
        find_slides(config)[0],
        Ledger(Store(config.out), recipe_of(*resolve_encoders(config.encoder), config)),
    )
    require_distinct(sources, config.slides)
    return divide(plan_jobs(sources, {"tiny": ledger}, "auto"), 2), ledger


def watched(slides: Path, tiny: Path, store: Path) -> Iterator[tuple[int, float, int]]:
    """Every second of `pulmo extract`: the slides that are done, the time, and the driver's memory."""
    command, started = [*PULMO, "extract", slides, "--encoder", tiny, "--out", store], time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        try:
            while driver.poll() is None:
                done = sum(len(os.listdir(folder)) for folder in store.glob("features/*"))
                yield done, time.perf_counter() - started, driver.memory_info().rss
                time.sleep(1)
        except GeneratorExit:
            driver.send_signal(signal.SIGINT)
            raise
    if driver.returncode:
        raise RuntimeError(f"{command} failed")


def feeding(config: ExtractConfig) -> float:
    """Tiles a second and a core that reach an actor, in a GPU's messages. Everything but Ray's start is counted."""
    (jobs, ledger), cores = planned(config), len(os.sched_getaffinity(0))
    read = partial(read_job, recipes={"tiny": ledger.recipe}, batch=MESSAGE_TILES["cuda"], cache_gb=config.cache_gb)

    def count(message: Message) -> int:
        return sum(map(len, message.tiles.values()))

    with ray_session():
        layout = Layout("cpu", 1, 1, 0.25, 0, cores, 0.5)
        arrivals = [
            (time.perf_counter(), tiles) for tiles in stream(lambda: jobs * 5, read, layout, lambda: count, 2e9)
        ]
    times, tiles = np.array(arrivals[len(arrivals) // 5 :]).T
    return tiles[1:].sum() / np.ptp(times) / cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=Path, help="a folder of 40x slides; default: generated")
    slides = slide_folder(parser.parse_args().slides)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        tiny, slide = save_timm_folder(root / "tiny", seed=0), make_slide(root / "small.svs", tiles=4)
        options = {"encoder": tiny, "out": root / "none"}
        print_row("Slides", "Planning, s", "First shard, s", "Driver, MB")
        for count in (400, 4_000, 40_000):
            folder, started = linked(slide, count), time.perf_counter()
            planned(ExtractConfig.parse(options | {"slides": folder}))
            planning = time.perf_counter() - started
            with closing(watched(folder, tiny, root / f"store-{count}")) as samples:
                _, first, held = next(sample for sample in samples if sample[0])
            print_row(f"{count:,}", planning, first, round(held / 1e6))

        done, seconds, held = np.array(list(watched(linked(slide, 2000), tiny, root / "store"))).T
        print_row("Of 2,000 slides", "ms a slide", "Driver, MB")
        for start in range(0, 2000, 500):
            part = (done > start) & (done < start + 500)
            cost = 1000 * np.ptp(seconds[part]) / np.ptp(done[part])
            print_row(f"{start + 1:,} to {start + 500:,}", cost, round(held[part].max() / 1e6))
        print(f"All were done after {seconds[-1]:.0f} s.")
        print(f"A core feeds {feeding(ExtractConfig.parse(options | {'slides': slides})):.0f} tiles/s.")


if __name__ == "__main__":
    main()
