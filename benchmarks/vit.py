"""ViTs once they have started, as a share of the rate of a large matrix product. Each core runs a copy of its own."""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from benchmarks.common import print_row
from pulmo_ray.base.allocation import usable_cpus
from pulmo_ray.base.devices import DTYPES, fast_precisions, prepare_process
from pulmo_ray.checks.device import random_network, smooth_tiles
from pulmo_ray.encoders.catalogue import CATALOGUE
from pulmo_ray.encoders.network import load_network
from pulmo_ray.encoders.resolve import Encoder, resolve_encoders
from pulmo_ray.encoders.runner import make_runner
from pulmo_ray.study.estimate import cost_of

NAMES = [*(f"timm:vit_{size}_patch14_dinov2.lvd142m" for size in ("small", "base", "large")), "virchow2"]
PRECISION = (fast_precisions("cpu") or ["fp32"])[0]


def encoder_of(name: str) -> Encoder:
    """Virchow2 is gated, so its weights are random."""
    return Encoder(CATALOGUE[name], (), "") if name in CATALOGUE else resolve_encoders([name])[0]


def rates(name: str) -> tuple[float, float]:
    """Return one core's tiles and operations a second. The two are timed in turn, so that both see the same load."""
    prepare_process(1)
    network = random_network(name) if name in CATALOGUE else load_network(encoder_of(name))
    run, tiles = make_runner(network, "cpu", PRECISION, False), smooth_tiles(4)
    square, seconds = torch.randn(2048, 2048).to(DTYPES[PRECISION]), []
    while len(seconds) < 6 or np.sum(seconds) < 10:
        started = time.perf_counter()
        run(tiles)
        between = time.perf_counter()
        square @ square
        seconds.append([between - started, time.perf_counter() - between])
    encoding, product = np.median(seconds[1:], axis=0)
    return len(tiles) / encoding, 2 * 2048**3 / product


def main() -> None:
    print_row(PRECISION, "Tiles/s", "GFLOPS", "Matrix product, GFLOPS", "Share")
    for name in NAMES:
        with ProcessPoolExecutor(usable_cpus()) as pool:
            tiles, peak = np.sum(list(pool.map(rates, [name] * usable_cpus())), axis=0)
            flops = tiles * pool.submit(cost_of, encoder_of(name)).result()[0]
        print_row(name, tiles, round(flops / 1e9), round(peak / 1e9), f"{flops / peak:.0%}")


if __name__ == "__main__":
    main()
