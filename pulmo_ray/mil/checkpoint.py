"""How far a fold's fit has come, as one safetensors file from which it can go on."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from pulmo_ray.base.states import pack_state, unpack_state
from pulmo_ray.tasks.registry import AnyTask


class Epoch(NamedTuple):
    stage: int
    epoch: int
    train_loss: float
    val_loss: float
    val_score: float


@dataclass(frozen=True)
class FoldCheckpoint:
    """A fold's saved state.

    `tensors` are named `<part>/<name>`. The parts are model, best and adam; or at the end, model and outputs.
    """

    history: list[Epoch]
    tensors: dict[str, Tensor]
    is_verified: bool = True

    @classmethod
    def of(
        cls, history: list[Epoch], model: nn.Module, optimiser: torch.optim.Optimizer, best: dict[str, Tensor]
    ) -> "FoldCheckpoint":
        adam = {
            f"{i}/{key}": value for i, state in optimiser.state_dict()["state"].items() for key, value in state.items()
        }
        return cls.from_parts(history, model=model.state_dict(), best=best, adam=adam)

    @classmethod
    def from_parts(cls, history: list[Epoch], **parts: dict[str, Tensor]) -> "FoldCheckpoint":
        return cls(
            history, {f"{p}/{name}": v.cpu().contiguous() for p, part in parts.items() for name, v in part.items()}
        )

    def part(self, name: str) -> dict[str, Tensor]:
        return {key.partition("/")[2]: value for key, value in self.tensors.items() if key.startswith(f"{name}/")}

    @property
    def is_finished(self) -> bool:
        return bool(self.part("outputs"))

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """A finished fit's probabilities or risks, by role."""
        return {role: values.numpy() for role, values in self.part("outputs").items()}

    def model_file(self) -> bytes:
        return save(self.part("model"))

    def is_sound(self, task: AnyTask, vouched: Collection[str]) -> bool:
        """Whether it can be trusted. A file without a checksum must have weights whose SHA-256 is `vouched` for."""
        if self.is_verified:
            return True
        is_vouched = self.is_finished and hashlib.sha256(self.model_file()).hexdigest() in vouched
        return is_vouched and all(map(task.is_read_out, self.outputs.values()))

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
        return pack_state(self.tensors, key=key, history=self.history)

    @classmethod
    def from_bytes(cls, data: bytes, keys: Collection[str], where: str) -> "FoldCheckpoint | None":
        """Return None for a file that is damaged, or whose key says that it is of other data or settings."""
        state = unpack_state(data, where)
        if state is None or state.facts.get("key") not in keys:
            return None
        return cls([Epoch(*epoch) for epoch in state.facts["history"]], state.tensors, state.is_verified)
