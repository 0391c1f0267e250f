"""Rename the tensors of ViTs that were saved by other libraries, to timm's names."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

State = dict[str, Tensor]
_FROM_TRANSFORMERS = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^layernorm": "norm",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_FROM_KEEP = {r"^visual\.": "", r"^visual_head\.": "head.", r"(ls\d)\.weight": r"\1.gamma"}


def _renamed(state: State, patterns: dict[str, str]) -> State:
    for pattern, replacement in patterns.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def is_from_transformers(state: State) -> bool:
    return any(key.endswith("embeddings.patch_embeddings.projection.weight") for key in state)


def from_transformers(state: State, backbone: Any) -> State:
    state = _renamed(state, _FROM_TRANSFORMERS)
    state = {key: value for key, value in state.items() if not key.startswith(("mask_token", "pooler.", "classifier."))}
    for key in [key for key in state if ".attn.query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)

    of_class, grid = state["pos_embed"].float().tensor_split([1], dim=1)
    side, has_registers = math.isqrt(grid.shape[1]), "reg_token" in state
    if (side, side) != (wanted := tuple(backbone.patch_embed.grid_size)):
        # transformers antialiases only in the model with registers.
        square = grid.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        grid = interpolate(square, wanted, mode="bicubic", antialias=has_registers).flatten(2).mT.contiguous()
    if has_registers:  # Registers have no position, so the class token's is added to it here.
        return state | {"cls_token": state["cls_token"] + of_class, "pos_embed": grid}
    return state | {"pos_embed": torch.cat([of_class, grid], dim=1)}


def from_keep(state: State) -> State:
    """Take KEEP's image tower, and leave its text tower."""
    return _renamed({key: value for key, value in state.items() if key.startswith("visual")}, _FROM_KEEP)
