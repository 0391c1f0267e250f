"""TransMIL (Shao et al. 2021): two layers of Nyström attention around a convolutional position encoding."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pulmo_ray.mil.interface import Aggregator, Output, Target
from pulmo_ray.mil.layers import HIDDEN, Dropout

_HEADS, _LANDMARKS, _TAPS, _INVERSE_STEPS = 8, 256, 33, 6


def times_pseudo_inverse(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows` [H, R, M] times the inverse of `matrix` [H, M, M], by six steps of Razavi et al.'s iteration.

    A step is Z <- Z q(P), where P = A Z and q(P) = (13 - 15 P + 7 P^2 - P^3) / 4. So P <- P q(P) needs no Z, which
    saves half of the large products. Z starts as the transpose of A over its largest row sum times column sum.
    """
    start = matrix.mT / (matrix.sum(dim=1).max() * matrix.sum(dim=2).max())
    product, rows = matrix @ start, rows @ start
    for step in range(_INVERSE_STEPS):
        inner = torch.baddbmm(rows, rows, product, beta=7, alpha=-1)
        outer = torch.baddbmm(rows, inner, product, beta=15, alpha=-1)
        rows = torch.baddbmm(rows, outer, product, beta=13 / 4, alpha=-1 / 4)
        if step < _INVERSE_STEPS - 1:
            square = product @ product
            lower, higher = torch.add(product, square, alpha=-15 / 13), torch.add(product, square, alpha=-1 / 7)
            product = torch.baddbmm(lower, square, higher, beta=13 / 4, alpha=7 / 4)
    return rows


class NystromLayer(nn.Module):
    """A layer of Nyström attention on [L, 512]. Up to 256 tokens each is its own landmark, so it is then exact."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.res_conv = nn.Conv2d(_HEADS, _HEADS, (_TAPS, 1), padding=(_TAPS // 2, 0), groups=_HEADS, bias=False)
        self.out = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), Dropout(0.1))

    def forward(self, x: Tensor, first_only: bool = False) -> tuple[Tensor, Tensor | None]:
        """Attend.

        With `first_only`, the class token's row alone, and its attention [L]: all that a last layer needs.
        """
        padding = -len(x) % _LANDMARKS if len(x) > _LANDMARKS else 0
        projected = functional.pad(self.qkv(self.norm(x)), (0, 0, padding, 0))
        q, k, v = (part.unflatten(1, (_HEADS, -1)).transpose(0, 1) for part in projected.chunk(3, dim=1))
        rows = slice(padding, padding + 1 if first_only else None)
        mixed = _nystrom(q, k, v, rows) if len(x) > _LANDMARKS else _attend(q[:, rows], k, v)
        mixed = mixed.transpose(0, 1).flatten(1)

        # The convolution of each head's values, as one depthwise filter over channels-last memory.
        local = projected[: padding + _TAPS if first_only else None, 2 * HIDDEN :].contiguous()
        taps = self.res_conv.weight.repeat_interleave(HIDDEN // _HEADS, dim=0)
        local = functional.conv2d(local[None, :, None].permute(0, 3, 1, 2), taps, None, 1, (_TAPS // 2, 0), 1, HIDDEN)
        out = x[: len(mixed)] + self.out(mixed + local[0, :, rows, 0].T)
        if not first_only:
            return out, None
        return out, (q[:, rows] @ k[:, padding:].mT / 8).detach().float().softmax(dim=2).mean(dim=0)[0]


def _nystrom(q: Tensor, k: Tensor, v: Tensor, rows: slice) -> Tensor:
    """Attend from some `rows` by way of the landmarks. The inverse is applied to whichever side of it is thinner."""
    marks, keys = (part.unflatten(1, (_LANDMARKS, -1)).mean(dim=2) for part in (q, k))
    queries, values = q[:, rows], _attend(marks, k, v).float()
    with torch.autocast(q.device.type, enabled=False):  # An inverse magnifies rounding errors.
        between = (marks.float() @ keys.float().mT / 8).softmax(dim=2)
        if queries.shape[1] == 1:
            weights = (queries.float() @ keys.float().mT / 8).softmax(dim=2)
            return (times_pseudo_inverse(weights, between) @ values).to(v.dtype)
        values = times_pseudo_inverse(values.mT, between.mT).mT
    return _attend(queries, keys, values.to(v.dtype))


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype == torch.bfloat16 and not q.is_cuda:  # There the fused kernel is three times slower than plain products.
        return (q / 8 @ k.mT).softmax(dim=2) @ v
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


class Ppeg(nn.Module):
    """The identity plus 7x7, 5x5 and 3x3 depthwise filters over the tiles laid out as a square, run as one filter."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.ModuleList(nn.Conv2d(HIDDEN, HIDDEN, side, groups=HIDDEN) for side in (7, 5, 3))

    def forward(self, tiles: Tensor) -> Tensor:
        side, filters = math.isqrt(len(tiles)), [dict(part.named_parameters()) for part in self.filters]
        weight = torch.stack([functional.pad(part["weight"], [margin] * 4) for margin, part in enumerate(filters)]).sum(
            0
        )
        bias = torch.stack([part["bias"] for part in filters]).sum(0)
        image = tiles.view(1, side, side, HIDDEN).permute(0, 3, 1, 2)
        return tiles + functional.conv2d(image, weight, bias, 1, 3, 1, HIDDEN).permute(0, 2, 3, 1).flatten(0, 2)


class TransMil(Aggregator):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.feature = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(inplace=True))
        self.cls_token = nn.Parameter(torch.randn(1, HIDDEN))
        self.layer1, self.position, self.layer2 = NystromLayer(), Ppeg(), NystromLayer()
        self.norm, self.classifier = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, outputs)

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        count, hidden = len(tiles), self.feature(tiles)
        square = torch.arange((math.isqrt(count - 1) + 1) ** 2, device=tiles.device) % count
        x, _ = self.layer1(torch.cat([self.cls_token, hidden, hidden[: len(square) - count]]))
        token, weights = self.layer2(torch.cat([x[:1], self.position(x[1:])]), first_only=True)
        # A tile that fills the square twice gets the mean of its two weights.
        attention = weights.new_zeros(count).index_add_(0, square, weights[1:]) / square.bincount() + 1e-30
        return Output(self.classifier(self.norm(token[0])), attention / attention.sum())
