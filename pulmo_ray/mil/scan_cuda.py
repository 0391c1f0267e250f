"""Mamba's selective scan and its gradients as Triton kernels. The shapes are those of `scan`, but `a` is [N, E].

A sequence is cut into chunks that run side by side. A first pass finds what each chunk does to a state of zero, a
short pass carries the true state from chunk to chunk, and a last pass runs each chunk from its true state. The
gradients go through the same three passes backwards. Nothing is added atomically, so results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK, _CHANNELS = 32, 64
# What a pass over the chunks writes.
_ENDS, _OUTPUTS, _STATES = map(tl.constexpr, range(3))


@triton.jit
def _forward_pass(
    u: tl.tensor,
    delta: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    decays: tl.tensor,
    length: int,
    E: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    e, n = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, N)
    cell, inside = n[:, None] * E + e[None, :], e < E
    rate = tl.load(a + cell, inside[None, :], 0.0)
    state, elapsed = tl.zeros((N, CHANNELS), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    if WRITES != _ENDS:
        state = tl.load(starts + chunk * N * E + cell, inside[None, :], 0.0)
    for offset in range(CHUNK):
        t = chunk * CHUNK + offset
        here = inside & (t < length)  # Past the end a step is 0, which leaves the state as it is.
        step, signal = tl.load(delta + t * E + e, here, 0.0), tl.load(u + t * E + e, here, 0.0)
        if WRITES == _STATES:
            tl.store(out + t * N * E + cell, state, here[None, :])
        drive = tl.load(b + t * N + n, t < length, 0.0)[:, None] * (step * signal)[None, :]
        state = tl.exp(step[None, :] * rate) * state + drive
        elapsed += step
        if WRITES == _OUTPUTS:
            tl.store(out + t * E + e, tl.sum(state * tl.load(c + t * N + n, t < length, 0.0)[:, None], 0), here)
    if WRITES == _ENDS:
        tl.store(out + chunk * N * E + cell, state, inside[None, :])
        tl.store(decays + chunk * N * E + cell, tl.exp(elapsed[None, :] * rate), inside[None, :])


@triton.jit
def _backward_pass(
    u: tl.tensor,
    delta: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    dy: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    du: tl.tensor,
    ddelta: tl.tensor,
    db: tl.tensor,
    dc: tl.tensor,
    length: int,
    E: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    """Run one pass of the backward scan.

    `out` gets each chunk's gradient of its first state, or in the last pass its part of the gradient of `a`.
    """
    chunk, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    e, n = block * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, N)
    cell, inside = n[:, None] * E + e[None, :], e < E
    rate = tl.load(a + cell, inside[None, :], 0.0)
    slope, da = tl.zeros((N, CHANNELS), tl.float32), tl.zeros((N, CHANNELS), tl.float32)
    if WRITES != _ENDS:
        slope = tl.load(starts + chunk * N * E + cell, inside[None, :], 0.0)
    for offset in range(CHUNK):
        t = chunk * CHUNK + CHUNK - 1 - offset
        here = inside & (t < length)
        step, pull = tl.load(delta + t * E + e, here, 0.0), tl.load(dy + t * E + e, here, 0.0)
        decay = tl.exp(step[None, :] * rate)
        slope += tl.load(c + t * N + n, t < length, 0.0)[:, None] * pull[None, :]
        if WRITES != _ENDS:
            signal, gate = tl.load(u + t * E + e, here, 0.0), tl.load(b + t * N + n, t < length, 0.0)[:, None]
            kept = decay * tl.load(states + t * N * E + cell, here[None, :], 0.0)
            drive, row = (step * signal)[None, :], (block * length + t) * N + n
            tl.store(dc + row, tl.sum((kept + gate * drive) * pull[None, :], 1), t < length)
            tl.store(db + row, tl.sum(slope * drive, 1), t < length)
            ddrive = tl.sum(slope * gate, 0)
            tl.store(du + t * E + e, ddrive * step, here)
            tl.store(ddelta + t * E + e, tl.sum(slope * kept * rate, 0) + ddrive * signal, here)
            da += slope * kept * step[None, :]
        slope *= decay
    tl.store(out + chunk * N * E + cell, slope if WRITES == _ENDS else da, inside[None, :])


@triton.jit
def _carry(
    first: tl.tensor,
    decays: tl.tensor,
    ends: tl.tensor,
    starts: tl.tensor,
    last: tl.tensor,
    chunks: int,
    CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = cell < CELLS
    state = tl.load(first + cell, inside)
    for count in range(chunks):
        at = (chunks - 1 - count if BACKWARDS else count) * CELLS + cell
        tl.store(starts + at, state, inside)
        state = tl.load(decays + at, inside) * state + tl.load(ends + at, inside)
    tl.store(last + cell, state, inside)


def _carried(first: Tensor, decays: Tensor, ends: Tensor, backwards: bool) -> tuple[Tensor, Tensor]:
    """Return the state at which each chunk is entered, and the one that leaves the last."""
    starts, last = torch.empty_like(ends), torch.empty_like(first)
    _carry[(triton.cdiv(first.numel(), 128),)](
        first, decays, ends, starts, last, len(ends), first.numel(), 128, backwards
    )
    return starts, last


def _layout(u: Tensor, a: Tensor) -> tuple[tuple[int, int], tuple[int, ...]]:
    """Return the grid of chunks and blocks of channels, and the sizes that the kernels take."""
    grid = triton.cdiv(len(u), _CHUNK), triton.cdiv(u.shape[1], _CHANNELS)
    return grid, (len(u), u.shape[1], len(a), _CHUNK, _CHANNELS)


def forward(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    """Return the output, the last state, and what `backward` needs of the chunks."""
    grid, sizes = _layout(u, a)
    ends, decays, y = a.new_empty(grid[0], *a.shape), a.new_empty(grid[0], *a.shape), torch.empty_like(u)
    _forward_pass[grid](u, delta, a, b, c, ends, ends, decays, *sizes, _ENDS, num_warps=2)
    starts, last = _carried(state, decays, ends, backwards=False)
    _forward_pass[grid](u, delta, a, b, c, starts, y, decays, *sizes, _OUTPUTS, num_warps=2)
    return y.addcmul_(u, d), last, starts, decays


def backward(
    u: Tensor,
    delta: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    starts: Tensor,
    decays: Tensor,
    dy: Tensor,
    dlast: Tensor,
) -> tuple[Tensor, ...]:
    """Return the gradients of the inputs of `forward`."""
    grid, sizes = _layout(u, a)
    states, parts = a.new_empty(len(u), *a.shape), torch.empty_like(starts)
    du, ddelta, (db, dc) = torch.empty_like(u), torch.empty_like(u), b.new_empty(2, grid[1], *b.shape)
    _forward_pass[grid](u, delta, a, b, c, starts, states, decays, *sizes, _STATES, num_warps=2)
    inputs, gradients = (u, delta, a, b, c, dy, states), (parts, du, ddelta, db, dc)
    _backward_pass[grid](*inputs, starts, *gradients, *sizes, _ENDS, num_warps=2)
    slopes, dstate = _carried(dlast, decays, parts, backwards=True)
    _backward_pass[grid](*inputs, slopes, *gradients, *sizes, _OUTPUTS, num_warps=2)
    return du.addcmul_(dy, d), ddelta, parts.sum(0), db.sum(0), dc.sum(0), (dy * u).sum(0), dstate
