"""DINO's projection head and loss."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

STUDENT_TEMPERATURE, TEACHER_TEMPERATURE = 0.1, 0.04
_HIDDEN, _BOTTLENECK = 2048, 256


class Head(nn.Module):
    """Features [B, D] to their cosines with K prototypes, [B, K]."""

    def __init__(self, width: int, prototypes: int) -> None:
        super().__init__()
        layers = [nn.Linear(width, _HIDDEN), nn.Linear(_HIDDEN, _HIDDEN), nn.Linear(_HIDDEN, _BOTTLENECK)]
        for layer in layers:
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.prototypes = nn.Parameter(torch.empty(prototypes, _BOTTLENECK).uniform_(-1, 1) / _BOTTLENECK**0.5)

    def forward(self, features: Tensor) -> Tensor:
        # Weight normalisation with a gain of 1. Dividing the outputs is cheaper than dividing the weights.
        return linear(normalize(self.mlp(features), dim=1), self.prototypes) / self.prototypes.norm(dim=1)


def targets(teacher: Tensor, centre: Tensor) -> Tensor:
    """Centred and sharpened."""
    return ((teacher.float() - centre) / TEACHER_TEMPERATURE).softmax(dim=1)


def dino_loss(student: Tensor, target: Tensor) -> Tensor:
    """Each view's cross-entropy with the other view's target. [2B, K] twice, first views first, to [2B]."""
    other = target.roll(len(target) // 2, dims=0)
    return -(other * (student.float() / STUDENT_TEMPERATURE).log_softmax(dim=1)).sum(dim=1)
