"""Tiles to stored features, at the fastest precision that agrees with float32."""

import numpy as np
import torch

from pulmo_ray.base.devices import fast_precisions
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.log import log
from pulmo_ray.encoders import cpu
from pulmo_ray.encoders.network import Network, load_network
from pulmo_ray.encoders.resolve import Encoder
from pulmo_ray.encoders.runner import Runner, make_runner, use_full_float32

PROMISED_COSINE = 0.999
# A few tiles stand for millions, so a precision that is chosen for the user must pass with room to spare.
CHOSEN_COSINE = 0.9995
_PROBE_TILES = {"cpu": 4, "cuda": 16}
# A blank tile is always encoded in float32. Its patches are all alike, so their rounding errors add up: in bf16,
# DINOv2-B's cosine on pure white is 0.99.
_BLANK_BELOW = 3


def _contrast(tiles: np.ndarray) -> np.ndarray:
    """Return the SD of each tile's green, in grey levels."""
    return tiles[:, ::8, ::8, 1].std(axis=(1, 2))


class Embedder:
    """The precision is settled on the first tiles that it is given."""

    def __init__(self, encoder: Encoder, device: str, precision: str = "auto", compile: str = "off") -> None:
        """Load an encoder. `compile` is on, off, or auto for a job long enough to repay it wherever it helps."""
        self.encoder, self.device, self.precision, self.compile = encoder, device, precision, compile
        self._network: Network | None = load_network(encoder)
        self._run: Runner | None = None
        self._exact: Runner | None = None

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        """Encode uint8 tiles [N, size, size, 3] as finite float16 features [N, D]."""
        if self._run is None:
            assert self._network
            self._run, self.precision = self._choose(self._network, tiles)
            self._network = None
        with np.errstate(over="ignore"):
            features = self._run(tiles).astype(np.float16)
            if (overflowed := ~np.isfinite(features).all(axis=1)).any():
                log.warning(f"{self.encoder.spec.name} overflows on some tiles, which are encoded again in float32.")
            if (again := overflowed | (_contrast(tiles) < _BLANK_BELOW) * (self.precision != "fp32")).any():
                self._exact = self._exact or make_runner(load_network(self.encoder), self.device, "fp32", False)
                features[again] = self._exact(tiles[again])
        if not np.isfinite(features).all():
            raise SlideError(f"{self.encoder.spec.name} gives features that are not finite in float16")
        return features

    def _ways(self) -> list[tuple[str, bool]]:
        """List the precisions to try, the fastest first, each with whether it is mixed with float32."""
        precisions = [*fast_precisions(self.device), "fp32"] if self.precision == "auto" else [self.precision]
        halves = [
            (precision, is_mixed) for is_mixed in (False, True) for precision in precisions if precision != "fp32"
        ]
        return halves + [("fp32", False)] * ("fp32" in precisions)

    def _choose(self, network: Network, tiles: np.ndarray) -> tuple[Runner, str]:
        # The flattest tiles and the busiest are the hardest.
        contrast = _contrast(tiles)
        usable = np.argsort(contrast, kind="stable")[min((contrast < _BLANK_BELOW).sum(), len(tiles) - 1) :]
        probe = tiles[usable[np.unique(np.linspace(0, len(usable) - 1, _PROBE_TILES[self.device]).astype(int))]]
        use_full_float32()
        with torch.no_grad():
            reference = network.to(self.device)(torch.from_numpy(probe).to(self.device)).cpu()
        network.cpu()
        helps = self.device == "cuda" or not cpu.can_fuse(network.backbone)
        attempts = {"on": [True], "off": [False], "auto": [True, False] if helps else [False]}[self.compile]
        chosen = self.precision == "auto"
        problem = ""
        for precision, is_mixed in self._ways():
            for compiled in attempts:
                name = f"{self.encoder.spec.name} in {'mixed ' * is_mixed}{precision}{', compiled,' * compiled}"
                try:
                    run = make_runner(network, self.device, precision, compiled, is_mixed)
                    cosine = torch.cosine_similarity(torch.from_numpy(run(probe)), reference).min().item()
                except RuntimeError as error:  # No compiler, or no kernel for this precision.
                    problem = str(error).partition("\n")[0]
                    log.debug(f"{name} failed:", exc_info=True)
                    log.warning(f"{name} cannot run, so a slower way is tried: {problem}")
                    continue
                if cosine >= (CHOSEN_COSINE if chosen else PROMISED_COSINE):
                    (log.warning if problem else log.debug)(f"{name} is used: its cosine with float32 is {cosine:.5f}.")
                    return run, precision
                problem = f"its cosine with float32 is {cosine:.5f}, and {PROMISED_COSINE} is needed"
                log.warning(f"{name} has a cosine of {cosine:.5f} with float32, so a more exact way is tried.")
        raise InputError(
            f"{self.encoder.spec.name} cannot run on {self.device} with --precision {self.precision}"
            f"{(' --compile on' if self.compile == 'on' else '')}: {problem}."
        )
