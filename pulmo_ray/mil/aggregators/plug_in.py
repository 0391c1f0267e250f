"""A user's own aggregator: any module from tiles [N, D] to logits [C], or to logits and attention [N]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pulmo_ray.base.errors import InputError
from pulmo_ray.mil.interface import Aggregator, Output, Target


class PlugIn(Aggregator):
    def __init__(self, name: str, module: nn.Module, outputs: int) -> None:
        super().__init__()
        self.name, self.module, self.outputs = name, module, outputs

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        try:
            result = self.module(tiles)
            logits, attention = (result, None) if isinstance(result, Tensor) else result
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # It is not our code.
            raise InputError(f"{self.name} fails on tiles {list(tiles.shape)}: {error!r}.") from error
        if logits.numel() != self.outputs or (attention is not None and attention.numel() != len(tiles)):
            raise InputError(f"{self.name} must give {self.outputs} logits, and any attention for each tile.")
        return Output(logits.flatten(), None if attention is None else attention.flatten().float())


def build_plug_in(name: str, make: Callable[[int, int], nn.Module], width: int, outputs: int) -> Aggregator:
    try:
        module = make(width, outputs)
    except Exception as error:  # It is not our code.
        raise InputError(f"{name} cannot be built from a width and a number of outputs: {error!r}.") from error
    return module if isinstance(module, Aggregator) else PlugIn(name, module, outputs)
