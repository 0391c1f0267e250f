"""What the benchmarks share: their slides, a stopwatch for whole processes, and the table that they print."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from pulmo_ray.slides.generate import generate_cohort

WORK = Path(os.environ.get("PULMO_BENCH_WORK", Path(__file__).parent / "work"))
PEERS = Path(__file__).parent / "peers"
PULMO = [sys.executable, "-m", "pulmo_ray"]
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


def peak_memory(command: Sequence[object]) -> tuple[float, float]:
    """In GB: the most that a process and its children held together, and the most that any one held."""
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    together = largest = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            held = [member.memory_full_info() for member in [process, *process.children(recursive=True)]]
            together, largest = max(together, sum(h.pss for h in held)), max(largest, *(h.rss for h in held))
        time.sleep(0.5)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return together / 1e9, largest / 1e9


def peer_python(name: str, *packages: str) -> Path:
    """Peers get an environment of their own, on the torch that we run."""
    python = WORK / name / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        pins = [f"{package}=={version(package)}" for package in ("torch", "torchvision")]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages, *pins], check=True)
    return python


def print_row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:,.1f}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)
