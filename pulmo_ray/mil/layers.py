"""Layers that several aggregators share."""

import torch
from torch import Tensor, nn

HIDDEN = 512


class Dropout(nn.Module):
    """A faster dropout. On a CPU, one random draw gives a byte to each of eight values. Rates are in 256ths."""

    def __init__(self, rate: float = 0.25) -> None:
        super().__init__()
        self.cut = round(256 * rate)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or x.is_cuda:
            return nn.functional.dropout(x, self.cut / 256, self.training)
        words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        keep = words.view(torch.uint8)[: x.numel()].view(x.shape).ge_(self.cut)
        return x * keep.to(x.dtype).mul_(256 / (256 - self.cut))


def projection(width: int, activation: nn.Module | None = None) -> nn.Sequential:
    """Make the first layer, from [N, width] to [N, 512]."""
    return nn.Sequential(nn.Linear(width, HIDDEN), activation or nn.ReLU(inplace=True), Dropout())


def attention_scores() -> nn.Sequential:
    """Make ungated attention, from [N, 512] to scores [N, 1]."""
    return nn.Sequential(nn.Linear(HIDDEN, 128), nn.Tanh(), nn.Linear(128, 1))


class GatedScores(nn.Module):
    """Gated attention, from [N, 512] to scores [N, maps]."""

    def __init__(self, maps: int) -> None:
        super().__init__()
        self.attention_a = nn.Sequential(nn.Linear(HIDDEN, 256), nn.Tanh(), Dropout())
        self.attention_b = nn.Sequential(nn.Linear(HIDDEN, 256), nn.Sigmoid(), Dropout())
        self.attention_c = nn.Linear(256, maps)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.attention_c(self.attention_a(hidden) * self.attention_b(hidden))


def pool(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Turn `scores` [N, M] into attention [M, N], in float32, and return it with its means [M, H] of `values`."""
    attention = scores.T.float().softmax(dim=1)
    return attention, attention.to(values.dtype) @ values
