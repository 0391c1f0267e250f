"""Build an encoder in float32 and load its weights strictly."""

import pickle
import re
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pulmo_ray.base.checkpoints import load_strictly, read_checkpoint
from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.encoders import key_layouts
from pulmo_ray.encoders.catalogue import EncoderSpec
from pulmo_ray.encoders.resolve import Encoder


class ConvStem(nn.Module):
    """CTransPath's patch embedding: [B, 3, H, W] to [B, H/4, W/4, C]."""

    def __init__(self, img_size: tuple[int, int], embed_dim: int, norm_layer: Any, **_: Any) -> None:
        super().__init__()
        self.grid_size = (img_size[0] // 4, img_size[1] // 4)
        layers: list[nn.Module] = []
        for before, after in [(3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)]:
            layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = norm_layer(embed_dim)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


class UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(features.float(), dim=-1)


class Network(nn.Module):
    """An encoder with its normalisation and pooling: uint8 tiles [B, size, size, 3] to float32 features [B, D]."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, backbone: Any) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.pooling = spec.pooling
        self.input_dtype = torch.float32
        self.register_buffer("mean", torch.tensor(spec.transform.mean) * 255, persistent=False)
        self.register_buffer("std", torch.tensor(spec.transform.std) * 255, persistent=False)

    def forward(self, tiles: Tensor) -> Tensor:
        # Permuting leaves the memory channels-last.
        images = ((tiles - self.mean) / self.std).to(self.input_dtype).permute(0, 3, 1, 2)
        if self.pooling == "model":
            return self.backbone(images).float()
        tokens = self.backbone.forward_features(images)
        if self.pooling == "cls":
            return tokens[:, 0].float()
        patches = tokens[:, self.backbone.num_prefix_tokens :]  # Neither the class token nor the registers.
        return torch.cat([tokens[:, 0].float(), patches.mean(1, dtype=torch.float32)], dim=1)


def build_backbone(spec: EncoderSpec) -> Any:
    """The architecture without a classifier, and with untrained weights."""
    import timm

    arguments: dict[str, Any] = spec.arguments | {"num_classes": 0}
    if spec.variant == "swiglu":
        arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    if spec.variant == "conv-stem":
        arguments["embed_layer"] = ConvStem
    if spec.norm_eps:
        arguments["norm_layer"] = partial(nn.LayerNorm, eps=spec.norm_eps)
    backbone: Any = timm.create_model(spec.architecture, pretrained=False, **arguments)
    if spec.variant == "keep":
        width = spec.width or backbone.embed_dim
        backbone.head = nn.Sequential(
            nn.Linear(backbone.embed_dim, width), nn.GELU(), nn.Linear(width, width), UnitLength()
        )
    if spec.variant == "stage3":
        backbone.layer4 = nn.Identity()
    return backbone


def load_network(encoder: Encoder) -> Network:
    spec = encoder.spec
    if encoder.module:  # Pickled by the command that started this work, and never read from a file.
        return Network(spec, pickle.loads(encoder.module)).cpu().float().eval().requires_grad_(False)
    import timm

    # Drawing a ViT's random weights takes longer than loading its real ones. Other families compute buffers too.
    is_plain = timm.models.is_model_in_modules(spec.architecture, ["vision_transformer", "resnet"])
    with torch.device("meta" if is_plain else "cpu"):
        backbone = build_backbone(spec)
    if any(b.is_meta and name not in backbone.state_dict() for name, b in backbone.named_buffers()):
        backbone = build_backbone(spec)

    state = read_checkpoint(encoder.files[0], "model", "state_dict")
    try:
        if key_layouts.is_from_transformers(state):
            state = key_layouts.from_transformers(state, backbone)
        elif spec.variant == "keep":
            state = key_layouts.from_keep(state)
        # timm's own translation of older key layouts and of position embeddings for another input size.
        elif translate := getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None):
            state = translate(state, backbone)
    except (RuntimeError, ValueError, KeyError, AttributeError, AssertionError) as error:
        raise InputError(f"{encoder.files[0]} does not fit {spec.name}: {error}") from error
    classifier = () if spec.variant == "keep" else backbone.pretrained_cfg.get("classifier") or ()
    unused = [classifier] if isinstance(classifier, str) else list(classifier)
    unused += ["layer4"] if spec.variant == "stage3" else []
    state = {key: value for key, value in state.items() if not key.startswith(tuple(f"{u}." for u in unused))}
    for lora, alpha in zip(encoder.files[1:], encoder.lora_alphas, strict=True):
        state = merge_lora(state, read_checkpoint(lora, "teacher"), alpha, str(lora))
    load_strictly(backbone, state, f"{encoder.files[0]} does not fit {spec.name}")
    return Network(spec, backbone).eval().requires_grad_(False)


def merge_lora(base: dict[str, Tensor], checkpoint: dict[str, Tensor], alpha: float, where: str) -> dict[str, Tensor]:
    """W + (alpha / rank) B A for the qkv and output projection of every block, from a DINO teacher or an adapter."""
    adapted = {
        re.sub(r"^(module\.)?(backbone\.)?(base_model\.model\.)?|(?<=\.)(base_layer|default)\.", "", key): value
        for key, value in checkpoint.items()
    }
    layers = [
        key.removesuffix(".weight") for key in base if re.fullmatch(r"blocks\.\d+\.attn\.(qkv|proj)\.weight", key)
    ]
    needed = {f"{layer}.lora_{part}.weight" for layer in layers for part in "AB"}
    if missing := sorted(needed - adapted.keys()):
        raise InputError(f"{where} lacks {len(missing)} of the {len(needed)} LoRA tensors: {format_list(missing, 2)}.")
    if unknown := sorted(key for key in adapted.keys() - needed - base.keys() if not key.startswith("head.")):
        raise InputError(f"{where} has tensors that its base model lacks: {format_list(unknown, 2)}.")
    merged = {key: adapted.get(key, value) for key, value in base.items()}
    for layer in layers:
        down, up = (adapted[f"{layer}.lora_{part}.weight"].float() for part in "AB")
        weight = merged[f"{layer}.weight"].float()
        if (len(up), down.shape[1]) != weight.shape or up.shape[1] != len(down):
            raise InputError(f"{where}: the LoRA tensors of {layer} do not fit its weight of {tuple(weight.shape)}.")
        merged[f"{layer}.weight"] = weight + alpha / len(down) * up @ down
    return merged
