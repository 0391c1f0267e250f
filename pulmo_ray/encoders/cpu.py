"""Rewrite a network for the CPU, on oneDNN's fused operators with weights packed once.

These are the operators that torch.compile would choose, without its 15 s of compiling or its need for a C++
compiler. The first layers stay in float32: on flat tiles, such as glass and mucin, their rounding errors all point
one way, and in bf16 took the cosine with float32 down to 0.998 for ResNet-50 and 0.97 for DINOv2.
"""

from typing import Any

import torch
from torch import Tensor, nn

_ONEDNN = torch.ops.mkldnn


class FusedConv(nn.Module):
    """Convolution, batch norm, an optional residual and ReLU in one pass."""

    def __init__(self, conv: Any, norm: Any, dtype: torch.dtype, relu: bool = True) -> None:
        super().__init__()
        conv = nn.utils.fuse_conv_bn_eval(conv, norm)
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weight = conv.weight.detach().to(dtype, memory_format=torch.channels_last)
        self.bias = conv.bias.detach().to(dtype)
        self.activation = "relu" if relu else "none"

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not self.weight.is_mkldnn:  # The best layout depends on the input's shape.
            self.weight = _ONEDNN._reorder_convolution_weight(self.weight, *self.geometry, list(x.shape))
        arguments = (x, self.weight, self.bias, *self.geometry)
        if residual is None:
            return _ONEDNN._convolution_pointwise(*arguments, self.activation, [], "")
        return _ONEDNN._convolution_pointwise_.binary(residual, *arguments, "add", 1.0, "relu", [], "")


class FusedResNet(nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.stem, self.pool = FusedConv(model.conv1, model.bn1, torch.float32), model.maxpool
        self.blocks = []
        for block in _blocks(model):
            layers = [(getattr(block, f"conv{n}", None), getattr(block, f"bn{n}", None)) for n in (1, 2, 3)]
            shortcut = block.downsample and FusedConv(block.downsample[0], block.downsample[1], dtype, relu=False)
            self.blocks.append(([FusedConv(conv, norm, dtype) for conv, norm in layers if conv], shortcut))

    def forward(self, images: Tensor) -> Tensor:
        x = self.pool(self.stem(images)).to(self.dtype)
        for (*first, last), shortcut in self.blocks:
            residual = shortcut(x) if shortcut else x
            for conv in first:
                x = conv(x)
            x = last(x, residual)
        return x.mean((2, 3), dtype=torch.float32)


class PackedLinear(nn.Module):
    """A linear layer, whose outputs are multiplied by any `gain`, and an optional GELU."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, gain: Tensor | None = None, gelu: bool = False
    ) -> None:
        super().__init__()
        if gain is not None:
            weight, bias = weight * gain[:, None], None if bias is None else bias * gain
        self.dtype = dtype
        self.weight, self.gelu = weight.detach().to(dtype), gelu
        if torch.cpu._is_avx512_supported():  # Without it, oneDNN's products and GELU are slower than torch's own.
            self.weight = _ONEDNN._reorder_linear_weight(self.weight, 512)  # For inputs of about 512 rows.
        self.bias = None if bias is None else bias.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            activation: tuple[Any, ...] = ("gelu", [], "none") if self.gelu else ("none", [], "")
            return _ONEDNN._linear_pointwise(x.to(self.dtype), self.weight, self.bias, *activation)
        y = nn.functional.linear(x.to(self.dtype), self.weight, self.bias)
        return nn.functional.gelu(y) if self.gelu else y


class FusedBlock(nn.Module):
    """A ViT's block, with its scales folded into its weights. The residual stream and the norms stay in float32.

    For a few hundred tokens, two matrix products beat the CPU's fused attention. With `only_class`, just the class
    token comes out, which spares most of the last block.
    """

    def __init__(self, block: Any, dtype: torch.dtype, exact_scores: bool, only_class: bool) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self.norm1, self.norm2, self.heads = block.norm1, block.norm2, attention.num_heads
        self.exact_scores, self.only_class = exact_scores, only_class
        of_queries = torch.ones(attention.qkv.out_features)
        of_queries[: len(of_queries) // 3] = attention.scale
        self.qkv = PackedLinear(attention.qkv.weight, attention.qkv.bias, dtype, of_queries)
        self.proj = PackedLinear(attention.proj.weight, attention.proj.bias, dtype, getattr(block.ls1, "gamma", None))
        self.gate_last = getattr(mlp, "gate_last", None)
        is_gelu = self.gate_last is None and type(mlp.act) is nn.GELU and mlp.act.approximate == "none"
        self.fc1 = PackedLinear(mlp.fc1.weight, mlp.fc1.bias, dtype, gelu=is_gelu)
        self.act = nn.Identity() if is_gelu else mlp.act
        self.fc2 = PackedLinear(mlp.fc2.weight, mlp.fc2.bias, dtype, getattr(block.ls2, "gamma", None))

    def _attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q = q[:, :, :1] if self.only_class else q
        if self.exact_scores:
            q, k = q.float(), k.float()
        # What all keys share changes no weight, but would make the scores large and their rounding coarse.
        k = k - k.mean(dim=2, keepdim=True)
        return self.proj(((q @ k.mT).softmax(-1).to(v.dtype) @ v).transpose(1, 2).flatten(2))

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.fc1(x)
        if self.gate_last is None:
            return self.fc2(self.act(hidden))
        values, gates = hidden.chunk(2, dim=-1)[:: 1 if self.gate_last else -1]
        return self.fc2(values * self.act(gates))

    def forward(self, x: Tensor) -> Tensor:
        x = (x[:, :1] if self.only_class else x) + self._attend(self.norm1(x))
        return x.add_(self._feed_forward(self.norm2(x)))


def _blocks(resnet: Any) -> list[Any]:
    stages = [getattr(resnet, f"layer{n}") for n in (1, 2, 3, 4)]
    return [block for stage in stages if isinstance(stage, nn.Sequential) for block in stage]


def _made_of(module: nn.Module, *kinds: type) -> bool:
    return all(type(part) in (*kinds, nn.Identity) for part in module.modules())


def _is_plain_resnet(model: Any) -> bool:
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    parts = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Sequential, BasicBlock, Bottleneck)
    return (
        type(model) is ResNet
        and (type(model.conv1), type(model.bn1), type(model.act1)) == (nn.Conv2d, nn.BatchNorm2d, nn.ReLU)
        and model.global_pool.pool_type == "avg"
        and all(_made_of(block, *parts) and len(block.downsample or "..") == 2 for block in _blocks(model))
    )


def _is_plain_vit(model: Any) -> bool:
    from timm.layers import Attention, GluMlp, Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

    return type(model) is VisionTransformer and all(
        type(block) is Block
        and _made_of(block.attn, Attention, nn.Linear, nn.Dropout)
        and block.attn.gate is None
        and type(block.mlp) in (Mlp, GluMlp)
        and isinstance(block.mlp.norm, nn.Identity)
        for block in model.blocks
    )


def can_fuse(backbone: nn.Module) -> bool:
    if not type(backbone).__module__.startswith("timm."):
        return False
    has_onednn = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    return (has_onednn and _is_plain_resnet(backbone)) or _is_plain_vit(backbone)


@torch.no_grad()
def fuse(backbone: Any, dtype: torch.dtype, pooling: str = "cls+mean", exact_scores: bool = False) -> nn.Module:
    """Make a faster equivalent of `backbone`, which is used up. `pooling` tells which of a ViT's tokens are needed."""
    if _is_plain_resnet(backbone):
        return FusedResNet(backbone, dtype)
    only_class = pooling == "cls" or (pooling == "model" and backbone.global_pool == "token")
    last = len(backbone.blocks) - 1
    for index, block in enumerate(backbone.blocks):
        own = dtype if index else torch.float32
        backbone.blocks[index] = FusedBlock(block, own, exact_scores, only_class and index == last)
    return backbone
