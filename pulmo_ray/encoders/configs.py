"""An encoder's spec from the config that timm or transformers keeps beside its weights."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.records import Transform
from pulmo_ray.encoders.catalogue import EncoderSpec

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
_VITS = ("vit", "dinov2", "dinov2_with_registers")
_PILLOW_FILTERS: dict[int, Any] = {2: "bilinear", 3: "bicubic"}


def from_timm_name(name: str) -> EncoderSpec:
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # A known architecture with an unknown tag.
        config = None
    if config is None or not config.hf_hub_id:
        known = timm.list_pretrained()
        hint = suggest(name, known if "." in name else {entry.partition(".")[0] for entry in known})
        raise InputError(f"Unknown encoder 'timm:{name}': timm has no such pretrained model. {hint}")
    spec = replace(_timm_spec(f"timm-{name}", name.partition(".")[0], {}, config.to_dict()), repo=config.hf_hub_id)
    return replace(spec, files=(config.hf_hub_filename,)) if config.hf_hub_filename else spec


def from_config(name: str, where: str, find: Callable[[str], Path]) -> EncoderSpec:
    """Read the config of a model at `where`, in either format. `find` gives the path of one of its files."""
    try:
        config = json.loads(find(CONFIG).read_bytes())
        if "architecture" not in config and "model_type" in config:
            _require_plain_vit(config, where)
            return _transformers_spec(name, config, json.loads(find(PREPROCESSOR).read_bytes()))
        arguments = config.get("model_args", {}) | {k: config[k] for k in ["global_pool"] if config.get(k)}
        return _timm_spec(name, config["architecture"], arguments, config["pretrained_cfg"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{where} is not a timm model folder, nor one of transformers, with a config.json ({error!r}). "
            f"For the weights of a catalogue encoder, use --encoder NAME --weights {where}."
        ) from error


def _timm_spec(name: str, architecture: str, arguments: dict[str, Any], data: dict[str, Any]) -> EncoderSpec:
    """Take timm's published transform and the model's own pooling. ViTs run at 224 px by default."""
    import timm

    if not timm.is_model(architecture):
        raise InputError(f"{name}: timm has no architecture '{architecture}'.")
    size = data["input_size"][-1]
    if timm.models.is_model_in_modules(architecture, ["vision_transformer", "deit", "eva"]):
        arguments = {"img_size": 224} | arguments
        size = arguments["img_size"]
    transform = Transform(
        size=size,
        resize=max(int(size / data.get("crop_pct", 1)), size),
        interpolation=data["interpolation"],
        mean=data["mean"],
        std=data["std"],
    )
    return EncoderSpec(name=name, architecture=architecture, arguments=arguments, pooling="model", transform=transform)


def _require_plain_vit(config: dict[str, Any], where: str) -> None:
    if config["model_type"] not in _VITS or config.get("hidden_act", "gelu") != "gelu":
        raise InputError(
            f"{where} is a '{config['model_type']}' with {config.get('hidden_act', 'gelu')}. Of transformers' models, "
            "ViT and DINOv2 with GELU are read. Give any other as a plug-in: see docs/python.md."
        )


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]


def _transformers_transform(steps: dict[str, Any]) -> Transform:
    """Follow an image processor's config, with the defaults of ViT's for what it leaves out."""
    resize = _side(steps.get("size", 224))
    size = _side(steps["crop_size"]) if steps.get("do_center_crop", "crop_size" in steps) else resize
    mean, std = (steps.get(key, [0.5] * 3) for key in ("image_mean", "image_std"))
    if not steps.get("do_normalize", True):
        mean, std = [0] * 3, [1] * 3
    how = _PILLOW_FILTERS[steps.get("resample", 3 if "crop_size" in steps else 2)]
    return Transform(size=size, resize=max(resize, size), interpolation=how, mean=mean, std=std)


def _transformers_spec(name: str, config: dict[str, Any], steps: dict[str, Any]) -> EncoderSpec:
    """Describe the same network as a timm ViT. Its feature is the class token after the last norm."""
    width, is_dinov2 = config["hidden_size"], config["model_type"] != "vit"
    hidden = int(width * config.get("mlp_ratio", 4)) if is_dinov2 else config["intermediate_size"]
    if is_gated := config.get("use_swiglu_ffn", False):
        hidden = 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
    transform, registers = _transformers_transform(steps), config.get("num_register_tokens", 0)
    arguments = {
        "img_size": transform.size,
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": (hidden + 0.5) / width,  # timm rounds the product down.
        "qkv_bias": config.get("qkv_bias", True),
        "init_values": 1.0 if is_dinov2 else None,
        "reg_tokens": registers,
        "no_embed_class": bool(registers),
    }
    return EncoderSpec(
        name=name,
        architecture="vit_base_patch16_224",
        arguments=arguments,
        variant="swiglu" if is_gated else None,
        norm_eps=config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
        transform=transform,
        width=width,
    )
