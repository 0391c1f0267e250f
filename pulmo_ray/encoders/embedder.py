"""Tiles to stored features, at the fastest precision that agrees with float32."""

import numpy as np
import torch

from pulmo_ray.base.devices import fast_precisions
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.log import log
from pulmo_ray.encoders import cpu
from pulmo_ray.encoders.network import Network, load_network
from pulmo_ray.encoders.resolve import Encoder
from pulmo_ray.encoders.runner import Runner, make_runner

PROMISED_COSINE = 0.999
# A few tiles stand for millions, so a precision that is chosen for the user must pass with room to spare.
CHOSEN_COSINE = 0.9995
_PROBE_TILES = {"cpu": 4, "cuda": 16}


class Embedder:
    """The precision is settled on the first tiles that it is given."""

    def __init__(self, encoder: Encoder, device: str, precision: str = "auto", compile: str = "off") -> None:
        """`compile` is on, off, or auto for a job long enough to repay it wherever it helps."""
        self.encoder, self.device, self.precision, self.compile = encoder, device, precision, compile
        self._network: Network | None = load_network(encoder)
        self._run: Runner | None = None
        self._exact: Runner | None = None

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        """uint8 [N, size, size, 3] to finite float16 [N, D]."""
        if self._run is None:
            assert self._network
            self._run, self.precision = self._choose(self._network, tiles)
            self._network = None
        with np.errstate(over="ignore"):
            features = self._run(tiles).astype(np.float16)
            if (overflowed := ~np.isfinite(features).all(axis=1)).any():
                log.warning(f"{self.encoder.spec.name} overflows on some tiles, which are encoded again in float32.")
                self._exact = self._exact or make_runner(load_network(self.encoder), self.device, "fp32", False)
                features[overflowed] = self._exact(tiles[overflowed])
        if not np.isfinite(features).all():
            raise SlideError(f"{self.encoder.spec.name} gives features that are not finite in float16")
        return features

    def _choose(self, network: Network, tiles: np.ndarray) -> tuple[Runner, str]:
        # The flattest tiles and the busiest are the hardest.
        by_contrast = np.argsort(tiles[:, ::8, ::8, 1].std(axis=(1, 2)), kind="stable")
        probe = tiles[by_contrast[np.unique(np.linspace(0, len(tiles) - 1, _PROBE_TILES[self.device]).astype(int))]]
        with torch.no_grad():
            reference = network(torch.from_numpy(probe))
        helps = self.device == "cuda" or not cpu.can_fuse(network.backbone)
        attempts = {"on": [True], "off": [False], "auto": [True, False] if helps else [False]}[self.compile]
        chosen = self.precision == "auto"
        problem = ""
        for precision in [*fast_precisions(self.device), "fp32"] if chosen else [self.precision]:
            for compiled in attempts:
                name = f"{self.encoder.spec.name} in {precision}{', compiled,' if compiled else ''}"
                try:
                    run = make_runner(network, self.device, precision, compiled)
                    cosine = torch.cosine_similarity(torch.from_numpy(run(probe)), reference).min().item()
                except RuntimeError as error:  # No compiler, or no kernel for this precision.
                    problem = str(error).partition("\n")[0]
                    log.debug(f"{name} failed:", exc_info=True)
                    log.warning(f"{name} cannot run, so a slower way is tried: {problem}")
                    continue
                if cosine >= (CHOSEN_COSINE if chosen else PROMISED_COSINE):
                    return run, precision
                problem = f"its cosine with float32 is {cosine:.5f}, and {PROMISED_COSINE} is needed"
                log.warning(f"{name} has a cosine of {cosine:.5f} with float32, so a more exact way is tried.")
        raise InputError(
            f"{self.encoder.spec.name} cannot run on {self.device} with --precision {self.precision}"
            f"{(' --compile on' if self.compile == 'on' else '')}: {problem}."
        )
