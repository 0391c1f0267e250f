"""Every command, from the shell, from Python and as a job, on a small input and on one ten times as large.

The encoder is a one-block ViT, so that all but the encoding shows. The Python calls share one process and one Ray.
The jobs go through `ray job submit` to an autoscaling cluster, whose one worker node the first of them starts.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import pulmo_ray
from benchmarks.common import PULMO, print_row, timed
from pulmo_ray.config.options import flag
from pulmo_ray.config.verbs import VERBS
from pulmo_ray.mil.aggregators.abmil import Abmil
from pulmo_ray.pipelines.runtime.session import one_session
from pulmo_ray.slides.generate import generate_cohort
from tests.autoscaling import autoscaling
from tests.support import random_classified, reader_study, save_timm_folder

Calls = dict[str, tuple[list[Any], dict[str, Any]]]


def inputs(root: Path, scale: int) -> None:
    rng = np.random.default_rng(scale)
    generate_cohort(str(root), 12 * scale, 10, seed=scale)
    save_timm_folder(root / "tiny", seed=0)
    label = rng.integers(3, size=1000 * scale)
    for name in "ab":
        random_classified(rng, len(label), label=label).frame().to_csv(root / f"{name}.csv", index=False)
    reader_study(rng, cases=60 * scale).to_csv(root / "reads.csv", index=False)
    pd.DataFrame({"reader": range(8)}).to_csv(root / "readers.csv", index=False)
    pd.DataFrame({"case": range(60 * scale)}).to_csv(root / "cases.csv", index=False)
    torch.save({"state_dict": Abmil(2560, 2).state_dict()}, root / "head.pth")
    cohort = "cohorts: {development: {slides: slides, labels: labels.csv}}"
    (root / "study.yaml").write_text(f"{cohort}\nencoders: [tiny]\ntasks: {{a: {{target: pattern, epochs: 3}}}}")


def calls(root: Path, out: Path) -> Calls:
    slides, store, tiny = [root / "slides"], [out / "extract"], {"encoder": root / "tiny"}
    task = {"labels": root / "labels.csv", "target": "pattern", "epochs": 3}
    return {
        "check": (slides, {}),
        "extract": (slides, tiny),
        "export": (store, {}),
        "import": ([out / "export"], {"encoder": "again"}),
        "pretrain": (slides, tiny | {"steps": 3, "batch": 16, "prototypes": 256}),
        "train": (store, task),
        "sweep": (store, task | {"space": "learning_rate=1e-4,2e-4"}),
        "predict": (slides, {"model": out / "train/model"}),
        "run": ([root / "study.yaml"], {}),
        "evaluate": ([root / "a.csv"], {}),
        "compare": ([root / "a.csv", root / "b.csv"], {}),
        "convert": ([root / "head.pth"], {}),
        "readers assign": ([root / "readers.csv"], {"cases": root / "cases.csv"}),
        "readers analyse": ([root / "reads.csv"], {}),
    }


def from_shell(command: str, first: list[Any], options: dict[str, Any], cluster: Any = None) -> None:
    line = [*PULMO, *command.split(), *first, *(f"{flag(name)}={value}" for name, value in options.items())]
    if cluster is None:
        timed(line)
    elif "succeeded" not in (log := cluster.submit(*line).communicate()[0]):
        raise RuntimeError(log)


def from_python(command: str, first: list[Any], options: dict[str, Any]) -> None:
    name = next(verb.name for verb in VERBS if verb.command == command)
    getattr(pulmo_ray, name)(first if first[1:] else first[0], **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="commands to time, with those that they build on; default: all")
    only, seconds = parser.parse_args().only, dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as scratch:
        roots = [Path(scratch, str(scale)) for scale in (1, 10)]

        def time_all(way: str, call: Callable[..., None]) -> None:
            for root in roots:
                for command, (first, options) in calls(root, root / way).items():
                    if command in (only or [command]):
                        started = time.perf_counter()
                        call(command, first, options | {"out": root / way / command})
                        seconds.setdefault(command, []).append(time.perf_counter() - started)

        for root in roots:
            inputs(root, int(root.name))
        time_all("shell", from_shell)
        with one_session():
            time_all("python", from_python)
        with autoscaling({"cpu": ({"CPU": len(os.sched_getaffinity(0))}, 1)}, idle_minutes=60) as cluster:
            time_all("job", partial(from_shell, cluster=cluster))
    print_row("Seconds", *(f"{way}, {size}" for way in ("Shell", "Python", "Job") for size in ("small", "large")))
    for command, row in seconds.items():
        print_row(f"`{command}`", *row)
    for command in (["--help"], ["list"], ["doctor", "--offline"]):
        print(f"pulmo {command[0]}: {timed([*PULMO, *command])[0]:.2f} s")


if __name__ == "__main__":
    main()
