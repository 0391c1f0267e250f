"""Layers that several aggregators share."""

import torch
from torch import Tensor, nn

HIDDEN = 512


class Dropout(nn.Module):
    """On a CPU, one random draw gives a byte to each of eight values. Rates are in 256ths."""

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
    """[N, width] to [N, 512]."""
    return nn.Sequential(nn.Linear(width, HIDDEN), activation or nn.ReLU(inplace=True), Dropout())


def attention_scores() -> nn.Sequential:
    """[N, 512] to [N, 1], ungated."""
    return nn.Sequential(nn.Linear(HIDDEN, 128), nn.Tanh(), nn.Linear(128, 1))


class GatedScores(nn.Module):
    """[N, 512] to [N, maps]."""

    def __init__(self, maps: int) -> None:
        super().__init__()
        self.attention_a = nn.Sequential(nn.Linear(HIDDEN, 256), nn.Tanh(), Dropout())
        self.attention_b = nn.Sequential(nn.Linear(HIDDEN, 256), nn.Sigmoid(), Dropout())
        self.attention_c = nn.Linear(256, maps)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.attention_c(self.attention_a(hidden) * self.attention_b(hidden))


def pool(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """`scores` [N, M] and `values` [N, H] to attention [M, N], normalised in float32, and its means [M, H]."""
    attention = scores.T.float().softmax(dim=1)
    return attention, attention.to(values.dtype) @ values
