"""Rewrite a network for the CPU, on oneDNN's fused operators with weights packed once.

These are the operators that torch.compile would choose, without its 15 s of compiling or its need for a C++
compiler. The first layers stay in float32: on flat tiles, such as glass and mucin, their rounding errors all point
one way, and in bf16 took the cosine with float32 down to 0.998 for ResNet-50 and 0.97 for DINOv2.
"""

from typing import Any

import torch
from timm.layers import Attention, Mlp
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vision_transformer import Block, VisionTransformer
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
    def __init__(self, linear: Any, dtype: torch.dtype, gelu: bool = False) -> None:
        super().__init__()
        self.dtype = dtype
        self.weight = _ONEDNN._reorder_linear_weight(linear.weight.to(dtype), 512)  # For inputs of about 512 rows.
        self.bias = None if linear.bias is None else linear.bias.to(dtype)
        self.activation: tuple[Any, ...] = ("gelu", [], "none") if gelu else ("none", [], "")

    def forward(self, x: Tensor) -> Tensor:
        return _ONEDNN._linear_pointwise(x.to(self.dtype), self.weight, self.bias, *self.activation)


class ShortAttention(nn.Module):
    """For a few hundred tokens, two matrix products beat the CPU's fused kernel. Scores stay in float32."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads, self.scale = (
            attention.qkv,
            attention.proj,
            attention.num_heads,
            attention.scale,
        )

    def forward(self, x: Tensor, **_: Any) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = ((q.float() * self.scale) @ k.float().mT).softmax(-1)
        return self.proj((weights.to(v.dtype) @ v).transpose(1, 2).flatten(2))


def _blocks(resnet: Any) -> list[Any]:
    stages = [getattr(resnet, f"layer{n}") for n in (1, 2, 3, 4)]
    return [block for stage in stages if isinstance(stage, nn.Sequential) for block in stage]


def _made_of(module: nn.Module, *kinds: type) -> bool:
    return all(type(part) in (*kinds, nn.Identity) for part in module.modules())


def _is_plain_resnet(model: Any) -> bool:
    parts = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Sequential, BasicBlock, Bottleneck)
    return (
        type(model) is ResNet
        and (type(model.conv1), type(model.bn1), type(model.act1)) == (nn.Conv2d, nn.BatchNorm2d, nn.ReLU)
        and model.global_pool.pool_type == "avg"
        and all(_made_of(block, *parts) and len(block.downsample or "..") == 2 for block in _blocks(model))
    )


def _is_plain_vit(model: Any) -> bool:
    return type(model) is VisionTransformer and all(
        type(block) is Block
        and _made_of(block.attn, Attention, nn.Linear, nn.Dropout)
        and block.attn.gate is None
        and isinstance(getattr(block.mlp, "norm", None), nn.Identity)
        for block in model.blocks
    )


def can_fuse(backbone: nn.Module) -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()
    # Without AVX-512, oneDNN's linear layers and GELU are slower than torch's own.
    return has_onednn and (_is_plain_resnet(backbone) or (_is_plain_vit(backbone) and torch.cpu._is_avx512_supported()))


def fuse(backbone: Any, dtype: torch.dtype) -> nn.Module:
    """A faster equivalent of `backbone`, which is used up. In a ViT the residual stream and norms stay float32."""
    if type(backbone) is ResNet:
        return FusedResNet(backbone, dtype)
    for index, block in enumerate(backbone.blocks):
        own = dtype if index else torch.float32
        mlp = block.mlp
        if type(block.mlp) is Mlp and type(mlp.act) is nn.GELU and mlp.act.approximate == "none":
            mlp.fc1, mlp.act = PackedLinear(mlp.fc1, own, gelu=True), nn.Identity()
        for parent in (block.attn, mlp):
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    setattr(parent, name, PackedLinear(child, own))
        block.attn = ShortAttention(block.attn)
    return backbone
