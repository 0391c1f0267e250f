"""Pretraining's steady rate beside a plain loop, on the same cores. benchmarks/gpu.py has the ViT-H case."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

from benchmarks.common import PEERS, PULMO, print_row, timed
from tests.support import section


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (patches := Path(scratch, "patches", "all")).mkdir(parents=True)
        for number in range(args.steps * args.batch):
            corner = section(number % 8)[300 + number * 37 % 500 :, 300 + number * 91 % 500 :]
            Image.fromarray(corner[:224, :224]).save(patches / f"{number}.jpg", quality=90)
        flags = ["--steps", args.steps, "--batch", args.batch, "--workers", min(os.cpu_count() or 1, args.batch)]
        timed(
            [
                *PULMO,
                "pretrain",
                patches,
                "--encoder",
                f"timm:{args.model}",
                *flags,
                "--device",
                "cpu",
                "--out",
                f"{scratch}/out",
            ]
        )
        history = pd.read_csv(f"{scratch}/out/history.csv")[1:]
        plain = float(
            timed([sys.executable, PEERS / "plain_pretrain.py", patches.parent, args.model, args.steps, args.batch])[1]
        )
    ours = 1 / (1 / history["tiles_per_s"]).mean()
    print_row("pulmo, tiles/s", "Plain loop, tiles/s", "pulmo is faster by", "Waiting for data")
    print_row(f"{ours:.2f}", f"{plain:.2f}", f"{ours / plain:.2f}", f"{history['data_wait'].mean():.2%}")


if __name__ == "__main__":
    main()
