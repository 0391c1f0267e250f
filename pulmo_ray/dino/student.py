"""One frozen backbone with LoRA and a head. The teacher is the same module, run on its own copy of what trains."""

import json
import re
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from pulmo_ray.base.errors import InputError
from pulmo_ray.config.pretrain import LORA_ALPHA, LORA_RANK
from pulmo_ray.dino.head import Head
from pulmo_ray.encoders.catalogue import EncoderSpec
from pulmo_ray.encoders.network import Network, build_backbone


def require_vit(spec: EncoderSpec) -> None:
    from timm.models import VisionTransformer

    is_timms = spec.architecture and not spec.needs_its_makers_code
    with torch.device("meta"):
        backbone = build_backbone(spec) if is_timms and spec.variant in (None, "swiglu") else None
    if not isinstance(backbone, VisionTransformer) or not all(hasattr(b, "attn") for b in backbone.blocks):
        raise InputError(
            f"{spec.name} is not a plain ViT: it is convolutional, or has another kind of attention, and LoRA adapts "
            "a ViT's fused qkv. Choose one such as uni, virchow2 or timm:vit_small_patch14_dinov2.lvd142m."
        )


def _lora_config() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=r"blocks\.\d+\.attn\.(qkv|proj)")


class Student(nn.Module):
    """Views [B, S, S, 3] to the features that `extract` would store, [B, D], and the head's outputs, [B, K]."""

    def __init__(self, network: Network, prototypes: int) -> None:
        from peft import inject_adapter_in_model

        super().__init__()
        inject_adapter_in_model(_lora_config(), network.backbone)
        self.network = network
        self.head = Head(network.backbone.embed_dim * (2 if network.pooling == "cls+mean" else 1), prototypes)

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network(views)
        return features, self.head(features)

    def halve(self) -> None:
        """Hold the frozen matrices in bf16, so that autocast does not convert them at every step."""
        for module in self.network.modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and not module.weight.requires_grad:
                module.to(torch.bfloat16)
            if hasattr(module, "cast_input_dtype_enabled"):  # peft would copy each input to float32 and back.
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]


def adapter_files(tensors: dict[str, Tensor]) -> tuple[bytes, bytes]:
    """The weights and the config of a PEFT adapter, from a Student's parameters."""
    weights = {
        re.sub(r"^network\.backbone\.(.*)\.default\.", r"base_model.model.\1.", name): value.cpu().contiguous()
        for name, value in tensors.items()
        if ".lora_" in name
    }
    return save(weights, {"format": "pt"}), json.dumps(_lora_config().to_dict(), indent=1).encode()
