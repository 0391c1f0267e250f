"""Run a network over tiles in batches of one fixed size, on a CPU or a GPU.

The last batch is padded. Kernels are then chosen, and graphs compiled, once; and a tile's features do not depend
on how the work was divided.
"""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pulmo_ray.base.devices import DTYPES
from pulmo_ray.base.log import log
from pulmo_ray.encoders import cpu
from pulmo_ray.encoders.network import Network

Runner = Callable[[np.ndarray], np.ndarray]
CPU_BATCH_PER_THREAD = 2  # Activations stay in the cache.
CUDA_BATCH = 128


def make_runner(network: Network, device: str, precision: str, compiled: bool, is_mixed: bool = False) -> Runner:
    """Make the function from uint8 tiles [N, size, size, 3] to float32 features [N, D]. `network` is left as it is.

    `is_mixed` keeps more in float32: on a GPU the weights and the residual stream, and on a CPU attention's scores.
    """
    shared = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    if device == "cuda":
        return CudaRunner(copy.deepcopy(network), DTYPES[precision], compiled, is_mixed)
    if cpu.can_fuse(network.backbone) and not compiled:
        tuned = copy.deepcopy(network, shared)
        tuned.backbone = cpu.fuse(tuned.backbone, DTYPES[precision], tuned.pooling, is_mixed)
        return CpuRunner(tuned)
    general = copy.deepcopy(network).to(memory_format=torch.channels_last)
    forward = torch.autocast("cpu", DTYPES[precision])(general.forward) if precision != "fp32" else general
    return CpuRunner(torch.compile(forward, dynamic=False, options={"freezing": True}) if compiled else forward)


def use_full_float32() -> None:
    """Switch TF32 off, with which a GPU's float32 convolutions would be less than that."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


class CpuRunner:
    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        self.forward = forward
        self.batch = CPU_BATCH_PER_THREAD * torch.get_num_threads()

    @torch.no_grad()
    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        buffer = np.zeros((self.batch, *tiles.shape[1:]), np.uint8)
        features = []
        for start in range(0, len(tiles), self.batch):
            part = tiles[start : start + self.batch]
            buffer[: len(part)] = part
            features.append(self.forward(torch.from_numpy(buffer))[: len(part)])
        return torch.cat(features).numpy()


class CudaRunner:
    """Half-precision weights and fused attention. The next batch is copied from pinned memory while this one runs."""

    def __init__(self, network: Network, dtype: torch.dtype, compiled: bool, is_mixed: bool) -> None:
        torch.backends.cudnn.benchmark = True
        network.input_dtype = torch.float32 if is_mixed else dtype
        network.backbone.to(dtype=network.input_dtype, memory_format=torch.channels_last)
        network.cuda()
        forward: Any = torch.compile(network, dynamic=False) if compiled else network
        self.forward = torch.autocast("cuda", dtype)(forward.__call__) if is_mixed else forward
        self.batch = CUDA_BATCH
        self.copies = torch.cuda.Stream()

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        use_full_float32()
        while True:
            try:
                return self._run(tiles)
            except torch.OutOfMemoryError:
                if self.batch == 1:
                    raise
                log.warning(f"The GPU has no room for {self.batch} tiles at once, so half as many are tried.")
            self.batch //= 2
            torch.cuda.empty_cache()

    @torch.no_grad()
    def _run(self, tiles: np.ndarray) -> np.ndarray:
        compute = torch.cuda.current_stream()
        features = []
        for start in range(0, len(tiles), self.batch):
            part = tiles[start : start + self.batch]
            # torch recycles pinned blocks, each only once its copy has ended.
            pinned = torch.empty((self.batch, *tiles.shape[1:]), dtype=torch.uint8, pin_memory=True)
            pinned.numpy()[: len(part)] = part
            with torch.cuda.stream(self.copies):
                batch = pinned.to("cuda", non_blocking=True)
            compute.wait_stream(self.copies)
            batch.record_stream(compute)
            features.append(self.forward(batch)[: len(part)])
        return torch.cat(features).cpu().numpy()
