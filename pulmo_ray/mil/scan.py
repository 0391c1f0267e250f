"""Mamba's selective scan, on the best kernel for the device.

    delta = softplus(step)      s[t] = exp(delta[t] A) s[t - 1] + delta[t] B[t] u[t]
    y[t] = (C[t] s[t] + D u[t]) silu(gate[t])

`u`, `step`, `gate` and `y` are [L, E]; `b` and `c` are [L, N]; `a` is [E, N]; `d` is [E]; a state is [N, E].
"""

import subprocess
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pulmo_ray.base.log import log

_CHUNK = 256


@cache
def _gpu_scan() -> Callable[..., tuple[Tensor, Tensor]]:
    """Return the Triton kernels if they can be built here. That needs a C compiler."""
    ones = torch.ones(16, 16, device="cuda")
    try:
        _TritonScan.apply(ones, ones, -ones, ones, ones, ones[0], ones)
    except (ImportError, RuntimeError, subprocess.CalledProcessError) as error:
        log.warning(f"Mamba's GPU kernels cannot be built ({error}), so a slower scan is used.")
        return chunked_scan
    return _TritonScan.apply


def selective_scan(
    u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, gate: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output and the last state."""
    state = a.new_zeros(a.shape[::-1]) if state is None else state
    with torch.autocast(u.device.type, enabled=False):
        scan = _gpu_scan() if u.is_cuda else _NumbaScan.apply
        y, last = scan(u.float(), functional.softplus(step.float()), a.T, b.float(), c.float(), d, state)
    return y.to(gate.dtype) * functional.silu(gate), last


def chunked_scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Plain PyTorch, for any device; `a` is [N, E]. Within a chunk, Hillis and Steele's scan takes log2 steps."""

    def chunk(u: Tensor, delta: Tensor, b: Tensor, c: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        decay, states = (delta[:, None] * a).exp(), (delta * u)[:, None] * b[:, :, None]
        for reach in (2**power for power in range((len(u) - 1).bit_length())):
            states = torch.cat([states[:reach], states[reach:] + decay[reach:] * states[:-reach]])
            decay = torch.cat([decay[:reach], decay[reach:] * decay[:-reach]])
        states = states + decay * state
        return (states * c[:, :, None]).sum(dim=1) + d * u, states[-1].clone()

    outputs = []
    for parts in zip(*(x.split(_CHUNK) for x in (u, delta, b, c)), strict=True):
        y, state = checkpoint(chunk, *parts, state, use_reentrant=False)
        outputs.append(y)
    return torch.cat(outputs), state


class _NumbaScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        from pulmo_ray.mil import scan_cpu

        inputs = tuple(x.detach().contiguous() for x in inputs)
        y, marks = map(torch.from_numpy, scan_cpu.forward(*(x.numpy() for x in inputs), torch.get_num_threads()))
        ctx.save_for_backward(*inputs[:-1], marks)
        return y, marks[-1].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        from pulmo_ray.mil import scan_cpu

        arrays = [x.contiguous().numpy() for x in (*ctx.saved_tensors, *gradients)]
        return tuple(map(torch.from_numpy, scan_cpu.backward(*arrays, threads=torch.get_num_threads())))


class _TritonScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        from pulmo_ray.mil import scan_cuda

        inputs = tuple(x.contiguous() for x in inputs)
        y, last, *chunks = scan_cuda.forward(*inputs)
        ctx.save_for_backward(*inputs[:-1], *chunks)
        return y, last

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        from pulmo_ray.mil import scan_cuda

        return scan_cuda.backward(*ctx.saved_tensors, *(x.contiguous() for x in gradients))
