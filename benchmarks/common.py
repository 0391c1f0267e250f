"""What the benchmarks share: their slides, a stopwatch for whole processes, and the table that they print."""

import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from pulmo_ray.slides.generate import generate_cohort

WORK = Path(os.environ.get("PULMO_BENCH_WORK", Path(__file__).parent / "work"))
# glibc keeps freed blocks of up to 1 GB, as pulmo's workers make it do.
TUNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def slide_folder(given: Path | None) -> Path:
    """The user's slides, or else about 10,000 generated tiles at 40x."""
    if given:
        return given
    if not (WORK / "cohort" / "labels.csv").exists():
        generate_cohort(str(WORK / "cohort"), patients=10, tiles=1050, mpp=0.25)
    return WORK / "cohort" / "slides"


def timed(command: Sequence[object], **environment: str) -> tuple[float, str]:
    """A process's wall time from start to exit, and the last line that it printed."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - started, done.stdout.strip().rpartition("\n")[2]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:,.1f}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)
