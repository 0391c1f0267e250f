"""Resampling beside a scikit-learn loop, and the statistics commands from start to exit."""

import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn import metrics

from benchmarks.common import PULMO, peak_memory, print_row, timed
from pulmo_ray.evaluation.metrics import metrics_table
from pulmo_ray.stats.predictions import Classified
from pulmo_ray.stats.resampling import Resampler
from tests.support import random_classified, reader_study, survival


def scikit_learn_loop(found: Classified, rng: np.random.Generator) -> None:
    for _ in range(1000):
        rows = rng.integers(len(found), size=len(found))
        label, probability = found.label[rows], found.probability[rows]
        metrics.roc_auc_score(label, probability, multi_class="ovr", average=None)
        metrics.multilabel_confusion_matrix(label, probability.argmax(axis=1))  # Every other metric follows from it.


def main() -> None:
    rng = np.random.default_rng(0)
    found, seconds = random_classified(rng, 1000, 4), []
    for work in (lambda: metrics_table(found, Resampler(), 1), lambda: scikit_learn_loop(found, rng)):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    ours, theirs = seconds
    print(f"1,000 resamples of 1,000 cases: {ours:.3f} s, scikit-learn {theirs:.1f} s ({theirs / ours:.0f}x)")

    risk = rng.normal(size=100_000)
    tables = {
        "small": random_classified(rng, 1000, 4, fold=np.arange(1000) % 5).frame(),
        "large": random_classified(rng, 100_000, 4, fold=np.arange(100_000) % 5).frame(),
        "survival": survival(rng.exponential(np.exp(-risk)), rng.random(100_000) < 0.6, risk).frame(),
        "reads": reader_study(rng, readers=8, cases=658),
    }
    tables |= {f"model{n}": random_classified(rng, 1000, 4, label=found.label).frame() for n in range(28)}
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, f"{name}.csv") for name in tables}
        for name, table in tables.items():
            table.to_csv(paths[name], index=False)
        print_row("Command", "Seconds", "Peak GB, all processes")
        for name, arguments in {
            "evaluate, 1,000 cases of 4 classes": ["evaluate", paths["small"]],
            "evaluate, 100,000 cases of 4 classes": ["evaluate", paths["large"]],
            "evaluate, 100,000 cases of survival": ["evaluate", paths["survival"]],
            "compare, 27 pairs of 1,000 cases": ["compare", *list(paths.values())[4:], "--against-first"],
            "readers analyse, 10,528 reads": ["readers", "analyse", paths["reads"]],
        }.items():
            command = [*PULMO, *arguments, "--out", Path(scratch, "out")]
            print_row(name, timed(command)[0], peak_memory(command)[0])


if __name__ == "__main__":
    main()
