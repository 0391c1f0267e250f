import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from pulmo_ray.mil import mamba, scan
from pulmo_ray.mil.mamba import Mamba

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def step_by_step(u, step, a, b, c, d, gate):
    delta, state, outputs = functional.softplus(step), 0, []
    for decay, drive, read in zip((delta[:, :, None] * a).exp(), (delta * u)[:, :, None] * b[:, None], c, strict=True):
        state = decay * state + drive
        outputs.append(state @ read)
    return (torch.stack(outputs) + d * u) * functional.silu(gate)


def assert_same_function(ours, theirs, inputs, device="cpu"):
    results = []
    for function, where in [(ours, {"device": device}), (theirs, {"dtype": torch.float64})]:
        leaves = [x.detach().to(**where).requires_grad_() for x in inputs]
        y = function(*leaves)
        weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
        results.append(
            [y, *torch.autograd.grad((y * weights).sum(), leaves, allow_unused=True, materialize_grads=True)]
        )
    for got, expected in zip(*results, strict=True):
        assert (got.cpu() - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-9


def scan_inputs(length, channels):
    torch.manual_seed(length)
    u, step, gate = torch.randn(3, length, channels)
    b, c = torch.randn(2, length, 16)
    return u, 3 * step - 3, -16 * torch.rand(channels, 16) ** 3, b, c, torch.randn(channels), gate


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("length", "channels"), [(1, 8), (15, 130), (16, 8), (17, 8), (700, 200), (20_000, 4)])
def test_scan_and_its_gradients(length, channels, device):
    assert_same_function(lambda *x: scan.selective_scan(*x)[0], step_by_step, scan_inputs(length, channels), device)


@pytest.mark.parametrize("length", [1, 255, 600])
def test_the_plain_pytorch_scan(length, monkeypatch):
    monkeypatch.setattr(scan._NumbaScan, "apply", scan.chunked_scan)
    assert_same_function(lambda *x: scan.selective_scan(*x)[0], step_by_step, scan_inputs(length, 8))


def block_by_the_book(block, x):
    weights = {name: value.detach().cpu().double() for name, value in block.state_dict().items()}

    def branch(tokens, name):
        signal, gate = (tokens @ weights["in_proj.weight"].T).chunk(2, dim=1)
        convolved = functional.conv1d(
            signal.T, weights[f"conv1d{name}.weight"], weights[f"conv1d{name}.bias"], padding=3, groups=32
        )
        u = functional.silu(convolved[:, : len(tokens)].T)
        low, b, c = (u @ weights[f"x_proj{name}.weight"].T).split([1, 16, 16], dim=1)
        step = low @ weights[f"dt_proj{name}.weight"].T + weights[f"dt_proj{name}.bias"]
        return step_by_step(u, step, -weights[f"A{name}_log"].exp(), b, c, weights[f"D{name}"], gate)

    y = branch(x, "")
    if block.bidirectional:
        y = (y + branch(x.flip(0), "_b").flip(0)) / 2
    if block.stride > 1:
        padded = torch.cat([x, x.new_zeros(-len(x) % block.stride, 16)])
        order = torch.tensor([i for start in range(block.stride) for i in range(start, len(padded), block.stride)])
        y = y + branch(padded[order], "_b")[order.argsort()][: len(x)]
    return y @ weights["out_proj.weight"].T


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"stride": 5}])
def test_the_block_whole_and_in_pieces(options, in_pieces, device, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(mamba, "WHOLE_UP_TO", 8)
        monkeypatch.setattr(mamba, "PIECE", 7)
    torch.manual_seed(0)
    block = Mamba(16, **options)
    with torch.no_grad():
        block.D.zero_()  # Or the skip would hide the scan.
    assert_same_function(block.to(device), lambda x: block_by_the_book(block, x), [3 * torch.randn(43, 16)], device)


def test_parameter_names_are_those_of_mamba_ssm():
    shapes = {name: tuple(value.shape) for name, value in Mamba(512).state_dict().items()}
    assert shapes == {
        "in_proj.weight": (2048, 512),
        "conv1d.weight": (1024, 1, 4),
        "conv1d.bias": (1024,),
        "x_proj.weight": (64, 1024),
        "dt_proj.weight": (1024, 32),
        "dt_proj.bias": (1024,),
        "A_log": (1024, 16),
        "D": (1024,),
        "out_proj.weight": (512, 1024),
    }


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_gpu_kernels_in_tritons_interpreter():
    script = """
from tests.mil.test_mamba import *
scan._NumbaScan.apply = scan._TritonScan.apply
assert_same_function(lambda *x: scan.selective_scan(*x)[0], step_by_step, scan_inputs(35, 70))
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=root, check=True)
