"""Check every CUDA path against CPU float32, and time it. It needs neither Ray nor any weights.

Encoders have random weights, so their fidelity here says little of real ones; `extract` checks that at each start.
With `--device cpu --small` it runs anywhere, which shows only that the script works.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pulmo_ray.base.devices import DTYPES, fast_precisions, prepare_process
from pulmo_ray.base.records import Bag
from pulmo_ray.config.pretrain import DinoOptions
from pulmo_ray.config.train import FitOptions
from pulmo_ray.dino.trainer import Trainer
from pulmo_ray.encoders.catalogue import CATALOGUE
from pulmo_ray.encoders.embedder import PROMISED_COSINE
from pulmo_ray.encoders.network import Network, build_backbone
from pulmo_ray.encoders.runner import make_runner
from pulmo_ray.mil.card import Architecture
from pulmo_ray.mil.fit import Fit, FoldSetup
from pulmo_ray.mil.mamba import Mamba
from pulmo_ray.mil.model import Model
from pulmo_ray.mil.registry import AGGREGATORS, parse_settings
from pulmo_ray.tasks.classification import Classification

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
parser.add_argument("--small", action="store_true", help="one block of each encoder, and short bags")
parser.add_argument("--peak-tflops", type=float, help="the card's dense bf16 peak; default: a large product's rate")
parser.add_argument("--slide", help="an .svs file, to check cuCIM's decoding on the GPU")
parser.add_argument("only", nargs="*", help="encoders, decoding, scan, aggregators, fits or dino; default: all")
ARGS = parser.parse_args()
DEVICE, IS_GPU = ARGS.device, ARGS.device == "cuda"
TILES, LENGTH, REPEATS = (2, 64, 1) if ARGS.small else (512, 4096, 5)
Line = tuple[str, bool, str]


def seconds(call: Callable[[], Any]) -> float:
    """The best of a few, after a first call that may compile."""
    times = []
    for _ in range(REPEATS + 1):
        started = time.perf_counter()
        call()
        if IS_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def tiles(count: int) -> np.ndarray:
    coarse = torch.rand(count, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    return (
        (255 * nn.functional.interpolate(coarse, 224, mode="bilinear")).byte().permute(0, 2, 3, 1).contiguous().numpy()
    )


def network_of(name: str) -> Network:
    torch.manual_seed(0)
    spec = CATALOGUE[name]
    if "init_values" in spec.arguments:  # At its initial layer scale a block would do nothing, and hide any error.
        spec = replace(spec, arguments=spec.arguments | {"init_values": 0.3} | ({"depth": 1} if ARGS.small else {}))
    return Network(spec, build_backbone(spec)).eval().requires_grad_(False)


def error(found: Tensor, expected: Tensor) -> float:
    return ((found.detach().cpu().float() - expected.detach()).abs().max() / expected.abs().max()).item()


class Fp8Linear(nn.Module):
    """One scale for the weight, and one for each input."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight8, self.scale = self.narrowed(linear.weight.cuda())
        self.bias = linear.bias

    @staticmethod
    def narrowed(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = x.abs().amax().float().clamp(min=1e-12) / 448
        return (x / scale).to(torch.float8_e4m3fn), scale

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = self.narrowed(x.flatten(0, -2))
        return torch._scaled_mm(rows, self.weight8.T, scale, self.scale, self.bias, out_dtype=x.dtype).unflatten(
            0, x.shape[:-1]
        )


def in_fp8(network: Network) -> Network:
    network = copy.deepcopy(network)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and not child.in_features % 16 and not child.out_features % 16:
                setattr(parent, name, Fp8Linear(child))
    return network


def encoders() -> Iterator[Line]:
    """Goal: twice an eager autocast loop. FP8 is only tried: `extract` does not offer it."""
    batch, half = tiles(TILES), (fast_precisions(DEVICE) or ["fp32"])[0]
    for name in ("resnet50", "uni", "virchow2"):
        network = network_of(name)
        expected, eager = network(torch.from_numpy(batch[:4])), copy.deepcopy(network).to(DEVICE)

        @torch.autocast(DEVICE, DTYPES[half], enabled=half != "fp32")
        def plain(eager: Network = eager) -> None:
            for part in torch.from_numpy(batch).float().split(128):
                eager(part.to(DEVICE)).cpu()

        baseline = seconds(plain)
        ways = {f"{half}{', compiled' * compiled}": (network, half, compiled) for compiled in {False, IS_GPU}}
        if IS_GPU and torch.cuda.get_device_capability() >= (8, 9) and name != "resnet50":
            ways["fp8, compiled (a trial)"] = in_fp8(network), "bf16", True
        for way, (model, precision, compiled) in ways.items():
            run = make_runner(model, DEVICE, precision, compiled)
            cosine = torch.cosine_similarity(torch.from_numpy(run(batch[:4])), expected).min().item()
            taken = seconds(lambda run=run: run(batch))
            facts = f"cosine {cosine:.5f}; {TILES / taken:,.0f} tiles/s, {baseline / taken:.1f}x the eager loop"
            yield f"{name}, {way}", cosine >= PROMISED_COSINE or "trial" in way, facts


def decoding() -> Iterator[Line]:
    """Trials: `extract` decodes on CPUs."""
    from torchvision.io import decode_jpeg, encode_jpeg

    jpegs = [encode_jpeg(torch.from_numpy(tile).permute(2, 0, 1), 90) for tile in tiles(TILES)]
    apart = (
        (torch.stack(decode_jpeg(jpegs, device=DEVICE)).cpu().float() - torch.stack(decode_jpeg(jpegs))).abs().mean()
    )
    rates = [TILES / seconds(lambda at=at: decode_jpeg(jpegs, device=at)) for at in (DEVICE, "cpu")]
    yield (
        "JPEG by torchvision",
        apart < 1,
        f"{apart:.2f} grey levels apart; {rates[0]:,.0f} tiles/s, and {rates[1]:,.0f} on a core",
    )
    if ARGS.slide:
        from cucim.clara import CuImage

        image = CuImage(ARGS.slide)
        region = [max(side // 2 - 1024, 0) for side in image.size("XY")], (2048, 2048)
        ours = torch.as_tensor(image.read_region(*region, device=DEVICE), device=DEVICE) if IS_GPU else None
        apart = (
            0.0 if ours is None else np.abs(ours.cpu().numpy() - np.asarray(image.read_region(*region), float)).mean()
        )
        times = [1000 * seconds(lambda at=at: image.read_region(*region, device=at)) for at in (DEVICE, "cpu")]
        yield (
            "cuCIM, 2048 px square",
            apart < 1,
            f"{apart:.2f} grey levels apart; {times[0]:.0f} ms, and {times[1]:.0f} on a core",
        )


def scan() -> Iterator[Line]:
    block, results = Mamba(512), []
    for device in ("cpu", DEVICE):
        inputs = torch.randn(LENGTH, 512, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        (outputs := block.to(device)(inputs)).square().sum().backward()
        results.append((outputs, inputs.grad))
    worst = max(map(error, results[1], results[0]))
    yield (
        "Mamba block",
        worst < 1e-3,
        f"error {worst:.1e}; a step takes {1000 * seconds(lambda: block(inputs).sum().backward()):.1f} ms",
    )


def aggregators() -> Iterator[Line]:
    """Goal: 1 ms for hila."""
    rng = np.random.default_rng(0)
    for name, spec in AGGREGATORS.items():
        if spec.runs_hub_code:
            continue
        width = spec.encoder[1] if spec.encoder else 1024
        bag = Bag(rng.normal(size=(LENGTH, width)).astype(np.float16), np.argwhere(np.ones((LENGTH // 64, 64))))
        model = Model(Architecture.of(Classification(tuple("abcd")), name, parse_settings(name, []), width))
        expected = model.logits([bag])
        apart = error(model.to(DEVICE).logits([bag]), expected)
        inputs = torch.from_numpy(bag.embeddings).to(DEVICE).float(), torch.from_numpy(bag.cells).to(DEVICE)
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, enabled=IS_GPU):
            taken = seconds(lambda model=model, inputs=inputs: model.net(*inputs))
        yield (
            f"{name}, {LENGTH:,} x {width:,}",
            apart < 1e-2,
            f"error {apart:.1e}; inference takes {1000 * taken:.2f} ms",
        )


def fits() -> Iterator[Line]:
    """Whole fits of one fold, on bags in which a twentieth of the tiles tell the class."""
    rng, count = np.random.default_rng(0), 24
    samples = pd.DataFrame({"sample_id": range(count), "patient_id": list(map(str, range(count)))})
    task, cells = Classification(("a", "b")), np.argwhere(np.ones((LENGTH // 64, 64)))
    truth = task.truth(samples.assign(label=["a", "b"] * (count // 2)))
    tiles = rng.standard_normal((count, LENGTH, 1024), np.float32)
    tiles[1::2, ::20, :256] += 3
    bags = [Bag(own.astype(np.float16), cells) for own in tiles]
    for name in (name for name, spec in AGGREGATORS.items() if not spec.weights and not spec.is_solver):
        design = Architecture.of(task, name, parse_settings(name, []), 1024)
        setup = FoldSetup(0, design, FitOptions(epochs=4), truth, np.arange(16), np.arange(16, count))
        for _ in range(2):  # The first builds the kernels.
            fit, started = Fit(setup, bags.__getitem__, DEVICE), time.perf_counter()
            history = fit.run()
        step = 1000 * (time.perf_counter() - started) / len(history) / len(setup.train)
        score = max(epoch.val_score for epoch in history)
        yield f"a fit of {name}", score > 0.9, f"validation AUC {score:.2f}; {step:.1f} ms for each bag and epoch"


def dino() -> Iterator[Line]:
    """Goal: 170 tiles/s on Virchow2's architecture."""
    network, sizes = network_of("virchow2"), {"steps": 100, "prototypes": 64 if ARGS.small else 65_536}
    width, blocks, tokens = network.backbone.embed_dim, network.backbone.blocks, 261
    # For two views: the teacher's pass, the student's, and the gradients of activations but not of frozen weights.
    flops = 2 * tokens * (3 * 2 * sum(p.numel() for p in blocks.parameters()) + 4 * 4 * tokens * width * len(blocks))
    losses = []
    for device, precision in [("cpu", "fp32"), (DEVICE, "auto")]:
        trainer = Trainer(copy.deepcopy(network), DinoOptions(batch=2, precision=precision, **sizes), device)
        losses.append([trainer.measure(trainer.step(step, tiles(2))).loss for step in (10, 11)][-1])
    square = torch.randn(
        size := 256 if ARGS.small else 8192, size, device=DEVICE, dtype=torch.bfloat16 if IS_GPU else torch.float32
    )
    peak = (ARGS.peak_tflops or 0) * 1e12 or 2 * size**3 / seconds(lambda: square @ square)
    batch = tiles(min(TILES, 192))
    for compiled in {False, IS_GPU}:
        trainer = Trainer(copy.deepcopy(network), DinoOptions(batch=len(batch), **sizes), DEVICE, compiled)
        rate = len(batch) / seconds(lambda trainer=trainer: trainer.step(10, batch))
        facts = f"loss {losses[1]:.4f} against {losses[0]:.4f}; {rate:,.1f} tiles/s, {rate * flops / peak:.0%} of peak"
        yield f"LoRA-DINO on ViT-H{', compiled' * compiled}", abs(losses[1] / losses[0] - 1) < 0.01, facts


def main() -> int:
    if IS_GPU and not torch.cuda.is_available():
        raise SystemExit("There is no GPU here.")
    prepare_process(torch.get_num_threads())
    print(torch.cuda.get_device_name() if IS_GPU else "CPU", f"torch {torch.__version__}")
    failures = 0
    for part in (
        part
        for part in (encoders, decoding, scan, aggregators, fits, dino)
        if part.__name__ in (ARGS.only or [part.__name__])
    ):
        try:
            for name, is_right, facts in part():
                failures += not is_right
                print(f"{'ok   ' if is_right else 'WRONG'} {name}: {facts}", flush=True)
        except Exception as failure:  # The other parts still run: time on a GPU is dear.
            failures += 1
            print(f"ERROR {part.__name__}: {failure!r}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
