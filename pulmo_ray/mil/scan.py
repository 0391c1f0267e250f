"""Mamba's selective scan, on the best kernel for the device.

    delta = softplus(step)      s[t] = exp(delta[t] A) s[t - 1] + delta[t] B[t] u[t]
    y[t] = (C[t] s[t] + D u[t]) silu(gate[t])

`u`, `step`, `gate` and `y` are [L, E]; `b` and `c` are [L, N]; `a` is [E, N]; `d` is [E]; a state is [N, E].
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_CHUNK = 256


@cache
def _cuda_kernel() -> Any:
    try:
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
    except ImportError:
        return None
    return selective_scan_fn


def carries_state(x: Tensor) -> bool:
    """Whether a scan can start from an earlier state. mamba-ssm's cannot."""
    return not (x.is_cuda and _cuda_kernel())


def selective_scan(
    u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, gate: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the last state."""
    if not carries_state(u):
        u, step, b, c, gate = (x.to(u.dtype).T[None].contiguous() for x in (u, step, b, c, gate))
        y, last = _cuda_kernel()(u, step, a, b, c, d, gate, None, True, True)
        return y[0].T, last[0].T
    state = a.new_zeros(a.shape[::-1]) if state is None else state
    with torch.autocast(u.device.type, enabled=False):
        scan = _NumbaScan.apply if u.device.type == "cpu" else chunked_scan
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
