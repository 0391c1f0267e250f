"""Check a device's paths against float32 on the CPU, and time them. It needs no weights and no slide reader.

Encoders have random weights, so their fidelity here says little of real ones; `extract` checks that at each start.
"""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pulmo_ray.base.devices import DTYPES, fast_precisions
from pulmo_ray.base.records import Bag
from pulmo_ray.checks.results import Finding, best_seconds, findings_of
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

Line = tuple[str, bool, str]
REMEDIES = {
    "encoders": "Give extract --precision fp32 --compile off. Compiling needs a C compiler and Python's headers.",
    "scan": "On a GPU, install triton and a C compiler; on a CPU, numba. Or leave out mambamil and hila.",
    "aggregators": "Give train and predict --device cpu.",
    "fits": "Give train --precision fp32, or --device cpu.",
    "dino": "Give pretrain --precision fp32 --compile off, or use a card with more memory.",
}


def smooth_tiles(count: int) -> np.ndarray:
    coarse = torch.rand(count, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    fine = nn.functional.interpolate(coarse, 224, mode="bilinear")
    return (255 * fine).byte().permute(0, 2, 3, 1).contiguous().numpy()


def random_network(name: str) -> Network:
    torch.manual_seed(0)
    spec = CATALOGUE[name]
    if "init_values" in spec.arguments:  # At its initial layer scale a block would do nothing, and hide any error.
        spec = replace(spec, arguments=spec.arguments | {"init_values": 0.3})
    return Network(spec, build_backbone(spec)).eval().requires_grad_(False)


def _error(found: Tensor, expected: Tensor) -> float:
    return ((found.detach().cpu().float() - expected.detach()).abs().max() / expected.abs().max()).item()


@dataclass(frozen=True)
class DeviceChecks:
    """The checks of one device, at one size.

    Each method that `REMEDIES` names is a check.

    Attributes:
        encoder_names: The last is a ViT, which is also pretrained.
        tiles: To a batch.
        length: Tiles to a bag, a multiple of 64.
        compiles: Whether torch.compile is tried too.
    """

    device: str
    encoder_names: Sequence[str]
    aggregator_names: Sequence[str]
    tiles: int
    length: int
    repeats: int = 1
    compiles: bool = False

    def run(self, names: Sequence[str] = tuple(REMEDIES)) -> Iterator[Finding]:
        for name in names:
            yield from findings_of(name, getattr(self, name), REMEDIES[name])

    def seconds(self, call: Callable[[], Any]) -> float:
        return best_seconds(call, self.repeats, torch.cuda.synchronize if self.device == "cuda" else lambda: None)

    def _bag(self, tiles: np.ndarray) -> Bag:
        return Bag(tiles.astype(np.float16), np.argwhere(np.ones((self.length // 64, 64))))

    def encoder_line(self, name: str, network: Network, tuned: Network, compiled: bool) -> Line:
        """Hold the `tuned` form of a network against the network, and against an eager loop under autocast."""
        batch, precision = smooth_tiles(self.tiles), (fast_precisions(self.device) or ["fp32"])[0]
        expected, eager = network(torch.from_numpy(batch[:4])), copy.deepcopy(network).to(self.device)

        @torch.autocast(self.device, DTYPES[precision], enabled=precision != "fp32")
        def plain() -> None:
            for part in torch.from_numpy(batch).float().split(128):
                eager(part.to(self.device)).cpu()

        run = make_runner(tuned, self.device, precision, compiled)
        cosine = torch.cosine_similarity(torch.from_numpy(run(batch[:4])), expected).min().item()
        taken, baseline = self.seconds(lambda: run(batch)), self.seconds(plain)
        facts = f"cosine {cosine:.5f}; {self.tiles / taken:,.0f} tiles/s, {baseline / taken:.1f}x an eager loop"
        return f"encoding with {name}, {precision}{', compiled' * compiled}", cosine >= PROMISED_COSINE, facts

    def encoders(self) -> Iterator[Line]:
        for name in self.encoder_names:
            network = random_network(name)
            for compiled in sorted({False, self.compiles}):
                yield self.encoder_line(name, network, network, compiled)

    def scan(self) -> Iterator[Line]:
        block, results = Mamba(512), []
        for device in ("cpu", self.device):
            inputs = torch.randn(self.length, 512, generator=torch.Generator().manual_seed(0))
            inputs = inputs.to(device).requires_grad_()
            (outputs := block.to(device)(inputs)).square().sum().backward()
            assert inputs.grad is not None
            results.append((outputs, inputs.grad))
        worst, taken = max(map(_error, results[1], results[0])), self.seconds(lambda: block(inputs).sum().backward())
        yield (
            "Mamba's scan",
            worst < 1e-3,
            f"error {worst:.1e}; a step on {self.length:,} tiles takes {1000 * taken:.1f} ms",
        )

    def aggregators(self) -> Iterator[Line]:
        for name in self.aggregator_names:
            width = encoder[1] if (encoder := AGGREGATORS[name].encoder) else 1024
            bag = self._bag(np.random.default_rng(0).normal(size=(self.length, width)))
            model = Model(Architecture.of(Classification(tuple("abcd")), name, parse_settings(name, []), width))
            expected = model.logits([bag])
            apart = _error(model.to(self.device).logits([bag]), expected)
            taken = self.seconds(partial(model.logits, [bag]))
            yield (
                f"predicting with {name}",
                apart < 1e-2,
                f"error {apart:.1e}; {1000 * taken:.1f} ms for {self.length:,} tiles",
            )

    def fits(self) -> Iterator[Line]:
        """Fit one fold, on bags in which a twentieth of the tiles tell the class."""
        count, task = 24, Classification(("a", "b"))
        samples = pd.DataFrame({"sample_id": range(count), "patient_id": list(map(str, range(count)))})
        truth = task.truth(samples.assign(label=["a", "b"] * (count // 2)))
        tiles = np.random.default_rng(0).standard_normal((count, self.length, 1024), np.float32)
        tiles[1::2, ::20, :256] += 3
        bags = list(map(self._bag, tiles))
        for name in self.aggregator_names:
            if AGGREGATORS[name].weights or AGGREGATORS[name].is_solver:
                continue
            design = Architecture.of(task, name, parse_settings(name, []), 1024)
            setup = FoldSetup(0, design, FitOptions(epochs=4), truth, np.arange(16), np.arange(16, count))
            for _ in range(2):  # The first builds the kernels.
                fit, started = Fit(setup, bags.__getitem__, self.device), time.perf_counter()
                history = fit.run()
            step = 1000 * (time.perf_counter() - started) / len(history) / len(setup.train)
            score = max(epoch.val_score for epoch in history)
            yield (
                f"training {name}",
                score > 0.9,
                f"validation AUC {score:.2f}; {step:.1f} ms for {self.length:,} tiles",
            )

    def dino(self) -> Iterator[Line]:
        network, losses = random_network(name := self.encoder_names[-1]), []
        sizes: dict[str, Any] = {"steps": 100, "prototypes": 65_536 if self.device == "cuda" else 1024}
        for device, precision in [("cpu", "fp32"), (self.device, "auto")]:
            options = DinoOptions(batch=2, **sizes | {"precision": precision})
            trainer = Trainer(copy.deepcopy(network), options, device)
            losses.append([trainer.measure(trainer.step(step, smooth_tiles(2))).loss for step in (10, 11)][-1])
        batch = smooth_tiles(min(self.tiles, 192))
        for compiled in sorted({False, self.compiles}):
            trainer = Trainer(copy.deepcopy(network), DinoOptions(batch=len(batch), **sizes), self.device, compiled)
            rate = len(batch) / self.seconds(partial(trainer.step, 10, batch))
            facts = f"loss {losses[1]:.4f} against {losses[0]:.4f}; {rate:,.1f} tiles/s"
            yield f"LoRA-DINO on {name}{', compiled' * compiled}", abs(losses[1] / losses[0] - 1) < 0.01, facts
