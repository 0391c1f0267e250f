"""How far a fold's fit has come, as one safetensors file from which it can go on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pulmo_ray.base.states import pack_state, unpack_state

FORMAT = 1


class Epoch(NamedTuple):
    stage: int
    epoch: int
    train_loss: float
    val_loss: float
    val_score: float


@dataclass(frozen=True)
class Progress:
    """`tensors` are named `<part>/<name>`. The parts are model, best and adam; or at the end, model and outputs."""

    history: list[Epoch]
    tensors: dict[str, Tensor]

    @classmethod
    def of(
        cls, history: list[Epoch], model: nn.Module, optimiser: torch.optim.Optimizer, best: dict[str, Tensor]
    ) -> "Progress":
        adam = {
            f"{i}/{key}": value for i, state in optimiser.state_dict()["state"].items() for key, value in state.items()
        }
        return cls.from_parts(history, model=model.state_dict(), best=best, adam=adam)

    @classmethod
    def from_parts(cls, history: list[Epoch], **parts: dict[str, Tensor]) -> "Progress":
        return cls(
            history, {f"{p}/{name}": v.cpu().contiguous() for p, part in parts.items() for name, v in part.items()}
        )

    def part(self, name: str) -> dict[str, Tensor]:
        return {key.partition("/")[2]: value for key, value in self.tensors.items() if key.startswith(f"{name}/")}

    @property
    def is_finished(self) -> bool:
        return bool(self.part("outputs"))

    def restore(self, model: nn.Module, optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
        """Load both, and return the best weights so far."""
        model.load_state_dict(self.part("model"))
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in self.part("adam").items():
            index, _, name = key.partition("/")
            state.setdefault(int(index), {})[name] = value
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return self.part("best")

    def to_bytes(self, key: str) -> bytes:
        return pack_state(self.tensors, FORMAT, key=key, history=self.history)

    @classmethod
    def from_bytes(cls, data: bytes, key: str, where: str) -> "Progress | None":
        """None for a file that is damaged, or whose `key` says that it is of other data or settings."""
        tensors, facts = unpack_state(data, FORMAT, where) or ({}, {})
        return cls([Epoch(*epoch) for epoch in facts["history"]], tensors) if facts.get("key") == key else None
