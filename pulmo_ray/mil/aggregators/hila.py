"""MambaMIL + HiLA-MIL (Sun et al. 2026), as the paper describes it or as its code does.

The first stage trains on the bag's loss alone. Its result becomes the teacher, whose attention divides each bag
into flows for the second stage.
"""

import copy
import math

import torch
from torch import Tensor, nn

from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import HIDDEN, attention_scores, pool, projection
from pulmo_ray.mil.mamba import Mamba


class Encoder(nn.Module):
    """Embedded tiles [N, 512] to attention [N] and the bag's feature [512]."""

    def __init__(self, form: str) -> None:
        super().__init__()
        self.is_paper = form == "paper"
        self.model, self.attention = Mamba(HIDDEN, bidirectional=self.is_paper), attention_scores()
        self.norm = nn.LayerNorm(HIDDEN)  # The released code stores it, and never applies it.

    def forward(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        # Vision Mamba's layer is normalised and residual. The code's is bare, and its attention reads the input.
        encoded = embedded + self.model(self.norm(embedded)) if self.is_paper else self.model(embedded)
        attention, pooled = pool(self.attention(encoded if self.is_paper else embedded), encoded)  # Eq. 3 and 4
        return attention[0], pooled[0].float()


def _soft_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    return -(target.float().softmax(dim=0) * logits.float().log_softmax(dim=0)).sum()


class Hila(Aggregator):
    def __init__(
        self,
        width: int,
        outputs: int,
        form: str,
        high: float,
        low: float,
        separation: float,
        momentum: float,
        class_weights: bool,
    ) -> None:
        super().__init__()
        self.high, self.low, self.separation, self.momentum = high, low, separation, momentum
        self.class_weights, self.stages = class_weights, 2 if separation else 1
        self.patch_to_emb, self.online_encoder = projection(width), Encoder(form)
        self.predictor = nn.Linear(HIDDEN, outputs)
        self.teacher: nn.Sequential | None = None
        self.heads: nn.ModuleList | None = None

    def begin_stage(self, stage: int) -> None:
        if stage == 1:
            self.teacher = copy.deepcopy(nn.Sequential(self.patch_to_emb, self.online_encoder)).requires_grad_(False)
            if self.online_encoder.is_paper:
                self.heads = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(2)).to(self.predictor.weight.device)

    @torch.no_grad()
    def after_update(self) -> None:
        if self.teacher is not None:
            student = [*self.patch_to_emb.parameters(), *self.online_encoder.parameters()]
            torch._foreach_lerp_(list(self.teacher.parameters()), student, 1 - self.momentum)  # type: ignore[arg-type]

    def finish(self) -> None:
        self.teacher = self.heads = None

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        if target is None or self.teacher is None:
            attention, pooled = self.online_encoder(self.patch_to_emb(tiles))
            return Output(self.predictor(pooled), attention)
        with torch.no_grad():
            guide, taught = self.teacher.eval()(tiles)
        embedded, order = self.patch_to_emb(tiles), guide.argsort(descending=True)
        high, low = (math.ceil(ratio * len(tiles)) for ratio in (self.high, self.low))

        def flow(rows: Tensor) -> Tensor:
            return self.online_encoder(embedded[rows.sort().values])[1]

        if self.heads is None:  # The code removes the tiles that the paper keeps.
            pooled, other = flow(order[min(high, len(tiles) - 1) :]), flow(order[: max(len(tiles) - low, 1)])
            loss = _soft_cross_entropy(taught / 0.1, pooled) - 0.01 * torch.cosine_similarity(pooled, other, dim=0)
            return Output(self.predictor(pooled), guide, self.separation * loss)
        attention, pooled = self.online_encoder(embedded)
        flows = self.heads[0](flow(order[: max(high, 1)])), self.heads[1](flow(order[-max(low, 1) :]))
        return Output(self.predictor(pooled), attention, self.separation * _soft_cross_entropy(*flows))  # Eq. 6 and 7
