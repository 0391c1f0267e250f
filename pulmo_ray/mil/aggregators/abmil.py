"""Attention-based MIL (Ilse et al. 2018), with the sizes and parameter names of PulmoFoundation's heads."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import HIDDEN, attention_scores, pool, projection

WHOLE_UP_TO, PIECE = 2**16, 2**13


class Abmil(Aggregator):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.feature = projection(width)
        self.attention = attention_scores()
        self.classifier = nn.Sequential(nn.Linear(HIDDEN, outputs))

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        if len(tiles) > WHOLE_UP_TO:
            return self._in_pieces(tiles)
        hidden = self.feature(tiles)
        attention, pooled = pool(self.attention(hidden), hidden)
        return Output(self.classifier(pooled[0]), attention[0])

    def _piece(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.feature(tiles)
        scores = self.attention(hidden)
        return scores[:, 0].float(), pool(scores, hidden)[1][0].float()

    def _in_pieces(self, tiles: Tensor) -> Output:
        """Pool a huge bag in pieces.

        Each piece is pooled alone, and computed again for the backward pass.

        Its weight is its share of attention.
        """
        parts = [checkpoint(self._piece, piece, use_reentrant=False) for piece in tiles.split(PIECE)]
        scores, means = zip(*parts, strict=True)
        shares = torch.stack([own.logsumexp(dim=0) for own in scores]).softmax(dim=0)
        pooled = (shares[:, None] * torch.stack(means)).sum(dim=0)
        return Output(self.classifier(pooled), torch.cat(scores).softmax(dim=0))
