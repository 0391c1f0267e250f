"""Planning 40,000 slides, and the cost of each of 2,000 small ones, with a one-block ViT as the encoder."""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.archive import linked
from benchmarks.common import PULMO, print_row
from pulmo_ray.config.slides import ExtractConfig
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.features.ledger import Ledger
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.extract.extraction import recipe_of
from pulmo_ray.pipelines.extract.plan import divide, plan_jobs
from pulmo_ray.slides.sources import find_slides, require_distinct
from tests.support import make_slide, save_timm_folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        tiny, slide = save_timm_folder(root / "tiny", seed=0), make_slide(root / "small.svs", tiles=4)
        [encoder] = resolve_encoders([str(tiny)])
        for count in (4_000, 40_000):
            config = ExtractConfig.parse({"slides": linked(slide, count), "encoder": tiny, "out": root / "none"})
            started, sources = time.perf_counter(), find_slides(config)[0]
            require_distinct(sources, config.slides)
            jobs = divide(
                plan_jobs(sources, {"tiny": Ledger(Store(config.out), recipe_of(encoder, config))}, "auto"), 64
            )
            print(f"Planning {len(jobs):,} slides: {time.perf_counter() - started:.2f} s.")

        command, samples = [*PULMO, "extract", linked(slide, 2000), "--encoder", tiny, "--out", root / "store"], []
        driver, started = (
            psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
            time.perf_counter(),
        )
        while driver.poll() is None:
            samples.append(
                (
                    len(list(root.glob("store/features/*/*.parquet"))),
                    time.perf_counter() - started,
                    driver.memory_info().rss,
                )
            )
            time.sleep(1)
        done, seconds, held = np.array([sample for sample in samples if 0 < sample[0] < 2000]).T
        print_row("Slides", "ms a slide", "Driver, MB")
        for start in range(0, 2000, 500):
            part = (done >= start) & (done < start + 500)
            print_row(
                f"{start + 1:,} to {start + 500:,}",
                1000 * np.ptp(seconds[part]) / np.ptp(done[part]),
                round(held[part].max() / 1e6),
            )
        print(f"The first was done after {seconds[0]:.0f} s, and all after {samples[-1][1]:.0f} s.")


if __name__ == "__main__":
    main()
