"""The Mamba block (Gu and Dao 2023), with mamba-ssm's parameter names."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pulmo_ray.mil.scan import selective_scan

STATES, TAPS = 16, 4
# Longer sequences run in pieces that are computed again for the backward pass, so memory stays near the input's.
WHOLE_UP_TO, PIECE = 8192, 2048


class Mamba(nn.Module):
    """A Mamba block on [L, d]. A second branch, with parameters named `_b`, scans in reverse or in strides."""

    def __init__(self, width: int, bidirectional: bool = False, stride: int = 1) -> None:
        super().__init__()
        inner, self.rank = 2 * width, math.ceil(width / 16)
        self.bidirectional, self.stride = bidirectional, stride
        self.in_proj, self.out_proj = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)
        for branch in ["", "_b"] if bidirectional or stride > 1 else [""]:
            step = nn.Linear(self.rank, inner)
            start = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
            step.bias = nn.Parameter(start.expm1().log())  # The inverse of softplus.
            self.add_module(f"conv1d{branch}", nn.Conv1d(inner, inner, TAPS, groups=inner))
            self.add_module(f"x_proj{branch}", nn.Linear(inner, self.rank + 2 * STATES, bias=False))
            self.add_module(f"dt_proj{branch}", step)
            self.register_parameter(
                f"A{branch}_log", nn.Parameter(torch.arange(1.0, STATES + 1).log().repeat(inner, 1))
            )
            self.register_parameter(f"D{branch}", nn.Parameter(torch.ones(inner)))

    def forward(self, x: Tensor) -> Tensor:
        # Both projections act on each token alone, so a short sequence shares them between the branches.
        is_long = len(x) > WHOLE_UP_TO
        tokens = x if is_long else self.in_proj(x)
        run = self._in_pieces if is_long else lambda branch, part: self._mix(branch, part)[0]
        y = run("", tokens)
        if self.bidirectional:
            y = (y + run("_b", tokens.flip(0)).flip(0)) / 2
        elif self.stride > 1:  # Visit 0, R, 2R, ..., 1, R + 1, ...
            strided = functional.pad(tokens, (0, 0, 0, -len(x) % self.stride)).unflatten(0, (-1, self.stride))
            second = run("_b", strided.transpose(0, 1).flatten(0, 1)).unflatten(0, (self.stride, -1))
            y = y + second.transpose(0, 1).flatten(0, 1)[: len(x)]
        return y if is_long else self.out_proj(y)

    def _mix(self, branch: str, projected: Tensor, state: Tensor | None = None, lead: int = 0) -> tuple[Tensor, Tensor]:
        """The first `lead` tokens only feed the causal convolution."""
        conv, step = getattr(self, f"conv1d{branch}"), getattr(self, f"dt_proj{branch}")
        signal, gate = projected.chunk(2, dim=1)
        # With time running down the image, not across it, oneDNN finds the weights' gradient five times sooner.
        image = functional.pad(signal, (0, 0, TAPS - 1 - lead, 0))[None, :, None].permute(0, 3, 1, 2)
        u = functional.conv2d(image, conv.weight[..., None], conv.bias, groups=len(conv.bias))
        u = functional.silu(u.permute(0, 2, 3, 1)[0, :, 0])
        low, b, c = getattr(self, f"x_proj{branch}")(u).split([self.rank, STATES, STATES], dim=1)
        a, d = -getattr(self, f"A{branch}_log").exp(), getattr(self, f"D{branch}")
        return selective_scan(u, step(low), a, b, c, d, gate[lead:], state)

    def _piece(self, branch: str, lead: int, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        y, state = self._mix(branch, self.in_proj(x), state, lead)
        return self.out_proj(y), state

    def _in_pieces(self, branch: str, x: Tensor) -> Tensor:
        outputs, state, before = [], None, x[:0]
        for part in x.split(PIECE):
            piece = partial(self._piece, branch, len(before))
            y, state = checkpoint(piece, torch.cat([before, part]), state, use_reentrant=False)
            outputs.append(y)
            before = part[1 - TAPS :]
        return torch.cat(outputs)
