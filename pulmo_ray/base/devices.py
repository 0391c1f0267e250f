"""Setting a process up to compute, and what its hardware can do."""

import ctypes
import platform

import torch
from torch import Tensor, distributed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def prepare_process(threads: int) -> None:
    """Fix the thread count, and keep freed memory.

    By default glibc hands every large block back to the kernel, and the next batch faults it in again: that is
    about 40% of an encoder's time on a CPU.
    """
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def fast_precisions(device: str) -> list[str]:
    """The reduced precisions that `device` computes natively, best first."""
    if device == "cuda":
        return ["fp16", "bf16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]
    return ["bf16"] if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported() else []


def trains_in_bf16(precision: str, device: str) -> bool:
    return precision == "auto" and "bf16" in fast_precisions(device)


def place_in_group() -> tuple[int, int]:
    """This process's rank, and the number of workers that it trains with. Alone, 0 and 1."""
    shared = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)


def summed(values: Tensor) -> Tensor:
    """Sum values over the group's workers, in place."""
    if place_in_group()[1] > 1:
        distributed.all_reduce(values)
    return values
