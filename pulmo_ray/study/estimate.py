"""Rough figures for a study's storage and time, good to about a factor of two."""

import time
from collections.abc import Iterable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pulmo_ray.base.allocation import usable_cpus
from pulmo_ray.base.devices import DTYPES, fast_precisions
from pulmo_ray.dino.views import VIEWS
from pulmo_ray.encoders.network import Network, build_backbone, load_network
from pulmo_ray.encoders.resolve import Encoder
from pulmo_ray.mil.registry import aggregator_spec

# timm's benchmarks have about 1,600 tiles a second for a ViT-L/16, of 123 GFLOP each. A GPU is fed 3,000 at most.
_GPU_FLOPS, _GPU_TILES_PER_S = 2e14, 3000
# Encoders reach about this share of the rate of a large matrix product.
_EFFICIENCY = 0.7
# Seconds of one core for each tile of the cohort, in a fold: of `auto`, and of an epoch of `abmil`.
_SOLVER_S, _EPOCH_S, _USUAL_EPOCHS = 1.6e-5, 2e-5, 12


def cost_of(encoder: Encoder) -> tuple[float, int]:
    """Count the operations that a tile takes, and its features."""
    spec, size = encoder.spec, encoder.spec.transform.size
    with torch.device("cpu" if encoder.module else "meta"), sdpa_kernel(SDPBackend.MATH):
        network = load_network(encoder) if encoder.module else Network(spec, build_backbone(spec)).eval()
        with FlopCounterMode(display=False) as counter:
            width = network.requires_grad_(False)(torch.zeros(1, size, size, 3, dtype=torch.uint8)).shape[1]
    return counter.get_total_flops(), width


def _cpu_flops() -> float:
    square, times = torch.ones(1024, 1024, dtype=DTYPES[(fast_precisions("cpu") or ["fp32"])[0]]), []
    for _ in range(8):
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    return _EFFICIENCY * 2 * 1024**3 / min(times) / torch.get_num_threads() * usable_cpus()


def _duration(seconds: float) -> str:
    for unit, length in [("days", 86_400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return "a minute or two"


def estimate(
    encodings: Iterable[tuple[Encoder, float]],
    pretraining: Iterable[tuple[Encoder, float]],
    fits: Iterable[tuple[str, int, float]],
) -> list[str]:
    """Say what a study takes from its start.

    Args:
        encodings: Each encoder, with the tiles that it will encode.
        pretraining: Any encoder to adapt, with the tiles of all its steps.
        fits: For each fold of each configuration, its aggregator, most epochs and tiles.
    """
    flops = size = tiles = 0.0
    for encoder, count in encodings:
        each, width = cost_of(encoder)
        flops, size, tiles = flops + count * each, size + count * (2 * width + 20), tiles + count
    # A step takes each view through the teacher, and forth and back through the student.
    flops += sum(3 * VIEWS * count * cost_of(encoder)[0] for encoder, count in pretraining)
    fitting = 0.0
    for name, epochs, count in fits:
        spec = aggregator_spec(name)
        fitting += 1 + count * spec.heft * (_SOLVER_S if spec.is_solver else _EPOCH_S * min(epochs, _USUAL_EPOCHS))
    here, lines = f"on this machine's {usable_cpus()} cores", []
    if flops:
        stored = f"{size / 1e9:,.0f} GB" if size >= 2e9 else f"{size / 1e6:,.0f} MB"
        on_gpu = _duration(max(flops / _GPU_FLOPS, tiles / _GPU_TILES_PER_S))
        lines.append(f"Storage: about {stored} of features, and as much again in the cache while training.")
        lines.append(
            f"Encoders: about {_duration(flops / _cpu_flops())} {here}, or by others' figures {on_gpu} on a GPU."
        )
    return [*lines, f"Sweeps: about {_duration(fitting / usable_cpus())} {here}. These are rough, and from the start."]
