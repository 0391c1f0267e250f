"""The selective scan and its gradient as numba kernels, vectorised over channels.

Shapes are those of `scan.chunked_scan`. Only every 16th state is kept; the backward pass computes the others again.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

_MARK, _LANES = 16, 128
_F = np.float32
_kernel = njit(nogil=True, fastmath=True, cache=True, error_model="numpy")


@intrinsic
def _as_float(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float32))

    return types.float32(types.int32), generate


@njit(inline="always", fastmath=True)
def _exp(x: Any) -> Any:
    """Compute exp(x) for x <= 0. libm's does not vectorise. The floor keeps states clear of slow subnormals."""
    x = max(x, _F(-30))
    power = np.floor(x * _F(1.442695041) + _F(0.5))
    r = x - power * _F(0.6931471806)
    series = _F(1) + r * (
        _F(1) + r * (_F(0.4999923) + r * (_F(0.1666711) + r * (_F(0.04189011) + r * _F(0.008312525))))
    )
    return series * _as_float(np.int32((np.int32(power) + np.int32(127)) << np.int32(23)))  # type: ignore[call-arg]


@_kernel
def _forward(start: int, stop: int, u: Any, delta: Any, a: Any, b: Any, c: Any, d: Any, y: Any, marks: Any) -> None:
    state, rates = marks[0, :, start:stop].copy(), a[:, start:stop].copy()
    for t in range(len(u)):
        signal, step, out, skip = u[t, start:stop], delta[t, start:stop], y[t, start:stop], d[start:stop]
        for e in range(stop - start):
            out[e] = skip[e] * signal[e]
        for n in range(len(a)):
            s, rate, into, read = state[n], rates[n], b[t, n], c[t, n]
            for e in range(stop - start):
                s[e] = _exp(step[e] * rate[e]) * s[e] + step[e] * signal[e] * into
                out[e] += read * s[e]
        if (t + 1) % _MARK == 0 or t + 1 == len(u):
            for n in range(len(a)):
                s, mark = state[n], marks[t // _MARK + 1, n, start:stop]
                for e in range(stop - start):
                    mark[e] = s[e]


@_kernel
def _backward(start: int, stop: int, inputs: Any, marks: Any, dy: Any, gradients: Any) -> None:
    u, delta, a, b, c, d = inputs
    du, ddelta, da, db, dc, dd, dstate = gradients
    width, count = stop - start, len(a)
    rates, carried, drates = a[:, start:stop].copy(), dstate[:, start:stop].copy(), np.zeros((count, width), _F)
    states, decays = np.empty((_MARK + 1, count, width), _F), np.empty((_MARK, count, width), _F)
    drive, ddrive, dstep = np.empty((_MARK, width), _F), np.empty(width, _F), np.empty(width, _F)
    db, dc = db[start // _LANES], dc[start // _LANES]
    for first in range((len(u) - 1) // _MARK * _MARK, -1, -_MARK):
        steps = min(_MARK, len(u) - first)
        for n in range(count):
            s, mark = states[0, n], marks[first // _MARK, n, start:stop]
            for e in range(width):
                s[e] = mark[e]
        for i in range(steps):
            signal, step, driven = u[first + i, start:stop], delta[first + i, start:stop], drive[i]
            for e in range(width):
                driven[e] = step[e] * signal[e]
            for n in range(count):
                before, after, decay, rate, into = (
                    states[i, n],
                    states[i + 1, n],
                    decays[i, n],
                    rates[n],
                    b[first + i, n],
                )
                for e in range(width):
                    decay[e] = _exp(step[e] * rate[e])
                    after[e] = decay[e] * before[e] + driven[e] * into
        for i in range(steps - 1, -1, -1):
            t = first + i
            signal, step, upstream, driven = u[t, start:stop], delta[t, start:stop], dy[t, start:stop], drive[i]
            for e in range(width):
                ddrive[e] = dstep[e] = 0
            for n in range(count):
                before, after, decay, rate = states[i, n], states[i + 1, n], decays[i, n], rates[n]
                g, drate, into, read, dinto, dread = carried[n], drates[n], b[t, n], c[t, n], _F(0), _F(0)
                for e in range(width):
                    total = g[e] + read * upstream[e]
                    dread += upstream[e] * after[e]
                    dinto += total * driven[e]
                    ddrive[e] += total * into
                    g[e] = total * decay[e]
                for e in range(width):
                    exponent = g[e] * before[e]
                    dstep[e] += exponent * rate[e]
                    drate[e] += exponent * step[e]
                db[t, n], dc[t, n] = dinto, dread
            dsignal, dsize, skip, dskip = du[t, start:stop], ddelta[t, start:stop], d[start:stop], dd[start:stop]
            for e in range(width):
                dsignal[e] = ddrive[e] * step[e] + upstream[e] * skip[e]
            for e in range(width):
                dsize[e] = ddrive[e] * signal[e] + dstep[e]
                dskip[e] += upstream[e] * signal[e]
    for n in range(count):
        for e in range(width):
            da[n, start + e], dstate[n, start + e] = drates[n, e], carried[n, e]


def _over_channels(kernel: Callable[..., None], channels: int, threads: int, *arguments: Any) -> None:
    def run(start: int) -> None:
        kernel(start, min(start + _LANES, channels), *arguments)

    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(run, range(0, channels, _LANES)))


def forward(*arguments: Any) -> tuple[np.ndarray, np.ndarray]:
    """Run the scan.

    From u, delta, a, b, c, d, the first state and the threads: y, and the kept states with the last at the end.
    """
    *inputs, state, threads = arguments
    y, marks = np.empty_like(inputs[0]), np.empty((-(-len(inputs[0]) // _MARK) + 1, *state.shape), _F)
    marks[0] = state
    _over_channels(_forward, y.shape[1], threads, *inputs, y, marks)
    return y, marks


def backward(*arrays: np.ndarray, threads: int) -> tuple[np.ndarray, ...]:
    """Compute the scan's gradients.

    From the inputs, the kept states and the gradients of y and of the last state: those of `forward`'s arrays.
    """
    u, delta, a, b, c, d, marks, dy, dlast = arrays
    db, dc = np.empty((2, -(-u.shape[1] // _LANES), *b.shape), _F)
    gradients = np.empty_like(u), np.empty_like(u), np.empty_like(a), db, dc, np.zeros_like(d), dlast.copy()
    _over_channels(_backward, u.shape[1], threads, (u, delta, a, b, c, d), marks, dy, gradients)
    return *gradients[:3], db.sum(axis=0), dc.sum(axis=0), *gradients[5:]
