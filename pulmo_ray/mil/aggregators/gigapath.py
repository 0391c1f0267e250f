"""Prov-GigaPath's slide encoder (Xu et al. 2024) under a new head: LongNet's dilated attention in plain PyTorch."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pulmo_ray.base.checkpoints import load_strictly, read_checkpoint
from pulmo_ray.mil.interface import Aggregator, Output, Target

BRANCHES = ((1024, 1), (5792, 2), (32768, 4), (185363, 8), (1048576, 16))
HEADS, MAX_TILES = 16, 160_000
_SCORES_AT_ONCE, _RECOMPUTE_FROM = 2**24, 2048


def _dilate(x: Tensor, segment: int, ratio: int) -> Tensor:
    """Thin the tokens out.

    [L, H, d] to [segments, H, kept, d]: head h keeps every `ratio`-th token, from offset h * ratio // H.
    """
    x = functional.pad(x, (0, 0, 0, 0, 0, -len(x) % segment)).unflatten(0, (-1, segment))
    x = functional.pad(x, (0, 0, 0, 0, 0, -segment % ratio)).unflatten(1, (-1, ratio)).unflatten(3, (ratio, -1))
    return x.diagonal(dim1=2, dim2=3).permute(0, 4, 2, 1, 3).flatten(1, 2)


def _restore(x: Tensor, segment: int, ratio: int, length: int, fill: float) -> Tensor:
    """The inverse of `_dilate`, with `fill` for the tokens that a head skipped."""
    kept = x.unflatten(1, (ratio, -1)).permute(0, 3, 2, 4, 1)
    full = x.new_full((len(x), x.shape[2], ratio, ratio, x.shape[1] // ratio, x.shape[3]), fill)
    full = full.diagonal_scatter(kept, dim1=2, dim2=3)
    return full.flatten(3, 4).flatten(1, 2)[:, :segment].flatten(0, 1)[:length]


@torch.no_grad()
def _log_sum_exp(q: Tensor, k: Tensor) -> Tensor:
    """Which torch's attention does not return."""
    step = max(_SCORES_AT_ONCE // k[..., 0].numel(), 1)
    parts = [(part @ k.mT * q.shape[-1] ** -0.5).float().logsumexp(-1, keepdim=True) for part in q.split(step, dim=2)]
    return torch.cat(parts, dim=2)


def dilated_attention(q: Tensor, k: Tensor, v: Tensor, branches: tuple[tuple[int, int], ...] = BRANCHES) -> Tensor:
    """Apply LongNet's attention to tensors [L, H, d]. As in the released model, padding is not masked."""
    outputs, weights = [], []
    for width, ratio in branches:
        segment = min(width, len(q))
        queries, keys, values = (_dilate(x, segment, ratio).contiguous() for x in (q, k, v))
        outputs.append(
            _restore(functional.scaled_dot_product_attention(queries, keys, values), segment, ratio, len(q), 0)
        )
        weights.append(_restore(_log_sum_exp(queries, keys), segment, ratio, len(q), -torch.inf))
    return (torch.stack(weights).softmax(dim=0).to(q.dtype) * torch.stack(outputs)).sum(dim=0)


def position_code(cells: Tensor, width: int) -> Tensor:
    """Encode cells [N, 2] as [N, width]. The row comes before the column."""
    rates = 10000 ** -(torch.arange(width // 4, device=cells.device) / (width // 4))
    angles = cells.flip(1).float()[:, :, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        linears = {f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}
        self.self_attn = nn.ModuleDict({**linears, "inner_attn_ln": nn.LayerNorm(width)})
        self.ffn = nn.ModuleDict(
            {
                "fc1": nn.Linear(width, 4 * width),
                "ffn_layernorm": nn.LayerNorm(4 * width),
                "fc2": nn.Linear(4 * width, width),
            }
        )
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The new tokens, and the class token's undilated attention [L]."""
        normed, attend, ffn = self.self_attn_layer_norm(x), self.self_attn, self.ffn
        q, k, v = (attend[f"{name}_proj"](normed).unflatten(1, (HEADS, -1)) for name in "qkv")
        x = x + attend["out_proj"](attend["inner_attn_ln"](dilated_attention(q, k, v).flatten(1)))
        x = x + ffn["fc2"](ffn["ffn_layernorm"](functional.gelu(ffn["fc1"](self.final_layer_norm(x)))))
        scores = torch.einsum("hd,lhd->hl", q[0].detach(), k[1:].detach()).float() * q.shape[-1] ** -0.5
        return x, scores.softmax(dim=1).mean(dim=0)


class GigaPath(Aggregator):
    def __init__(self, width: int, outputs: int, hidden: int = 768, depth: int = 12) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, hidden))
        self.patch_embed = nn.ModuleDict({"proj": nn.Linear(width, hidden)})
        self.layers = nn.ModuleList(Layer(hidden) for _ in range(depth))
        self.layer_norm, self.norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden, eps=1e-6)
        self.head = nn.Linear(hidden, outputs)

    def load_released(self, path: Path) -> None:
        state = {key.removeprefix("encoder."): value for key, value in read_checkpoint(path, "model").items()}
        load_strictly(self, state | self.head.state_dict(prefix="head."), f"{path} is not GigaPath's slide encoder")

    def forward(self, tiles: Tensor, cells: Tensor | None = None, target: Target | None = None) -> Output:
        assert cells is not None
        rows = torch.linspace(0, len(tiles) - 1, min(len(tiles), MAX_TILES), dtype=torch.float64).round().long()
        rows = rows.to(tiles.device)
        x = self.patch_embed["proj"](tiles[rows]) + position_code(cells[rows], self.cls_token.shape[2])
        x = torch.cat([self.cls_token[0], x])
        for layer in self.layers:
            is_long = torch.is_grad_enabled() and len(x) > _RECOMPUTE_FROM
            x, weights = checkpoint(layer, x, use_reentrant=False) if is_long else layer(x)
        attention = weights.new_zeros(len(tiles)).index_copy_(0, rows, weights)
        return Output(self.head(self.norm(self.layer_norm(x[0]))), attention)
