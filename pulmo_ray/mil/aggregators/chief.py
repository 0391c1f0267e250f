"""CHIEF's slide encoder (Wang et al. 2024) under a new head, as PulmoFoundation fine-tunes it."""

from pathlib import Path

import torch
from torch import Tensor, nn

from pulmo_ray.base.checkpoints import load_strictly, read_checkpoint
from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import HIDDEN, GatedScores, pool, projection

_ORGANS, _LUNG = 19, 6


class Chief(Aggregator):
    organ_embedding: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.attention_net = projection(width).append(GatedScores(1))
        self.text_to_vision = projection(768)
        self.register_buffer("organ_embedding", torch.zeros(_ORGANS, 768))
        self.head = nn.Linear(HIDDEN, outputs)

    def load_released(self, path: Path) -> None:
        old_heads = ("classifiers.", "instance_classifiers.", "att_head.")
        state = {key: value for key, value in read_checkpoint(path).items() if not key.startswith(old_heads)}
        load_strictly(self, state | self.head.state_dict(prefix="head."), f"{path} is not CHIEF's slide encoder")

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        hidden = self.attention_net[:3](tiles)
        attention, pooled = pool(self.attention_net[3](hidden), hidden)
        return Output(self.head(pooled[0] + self.text_to_vision(self.organ_embedding[_LUNG])), attention[0])
