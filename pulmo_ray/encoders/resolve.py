"""From what the user typed after --encoder to a spec with its weights on disk."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.records import Transform
from pulmo_ray.encoders import weights
from pulmo_ray.encoders.catalogue import CATALOGUE, EncoderSpec

_ALIASES = {"gigapath": "prov-gigapath", "uni2": "uni2-h", "uni2h": "uni2-h"}


@dataclass(frozen=True)
class Encoder:
    """`files` are the weights, followed by the LoRA checkpoint if there is one."""

    spec: EncoderSpec
    files: tuple[Path, ...]
    digest: str


def store_name(name: str) -> str:
    """The folder in a store for a catalogue or timm name."""
    key = name.lower().replace("_", "-")
    key = _ALIASES.get(key, key)
    return key if key in CATALOGUE else name.replace("timm:", "timm-", 1)


def resolve_encoders(names: list[str], local: str | None = None) -> list[Encoder]:
    specs = list({spec.name: spec for spec in map(_spec, dict.fromkeys(names))}.values())
    where = Path(local).expanduser().absolute() if local else None
    if where and not where.exists():
        raise InputError(f"--weights {local}: no such file or folder on this machine.")
    needs = [[CATALOGUE[spec.base], spec] if spec.base else [spec] for spec in specs]
    found: dict[str, Path | None] = {}
    for part in (part for parts in needs for part in parts) if where else ():
        assert where
        alone = len(specs) == 1 and (where.is_dir() or part is specs[0])
        found[part.name] = weights.find_local(part, where, alone)
    if where and not any(found.values()):
        expected = ", ".join(f"{spec.name}/{Path(spec.files[0]).name}" for spec in specs)
        raise InputError(f"--weights {local} holds no weights for these encoders. Expected below it: {expected}.")
    encoders = []
    for spec, parts in zip(specs, needs, strict=True):
        files = tuple(_own_file(part) or found.get(part.name) or weights.fetch(part) for part in parts)
        encoders.append(Encoder(spec, files, "+".join(map(weights.digest, files))))
    return encoders


def _own_file(spec: EncoderSpec) -> Path | None:
    return Path(spec.files[0]) if Path(spec.files[0]).is_absolute() else None


def _spec(name: str) -> EncoderSpec:
    if name.startswith("timm:"):
        return _from_timm(name.removeprefix("timm:"))
    if store_name(name) in CATALOGUE:
        return CATALOGUE[store_name(name)]
    if (folder := Path(name).expanduser().resolve()).is_dir():
        return _from_folder(folder)
    raise InputError(f"Unknown encoder '{name}'. {suggest(name, CATALOGUE)} Also accepted: timm:<name>, or a folder.")


def _from_timm(name: str) -> EncoderSpec:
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


def _from_folder(folder: Path) -> EncoderSpec:
    """A model as timm saves it for the hub: config.json beside the weights."""
    import timm

    try:
        text = (folder / "config.json").read_bytes()
        config = json.loads(text)
        arguments = config.get("model_args", {}) | {k: config[k] for k in ["global_pool"] if config.get(k)}
        spec = _timm_spec(folder.name, config["architecture"], arguments, config["pretrained_cfg"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder} is not a timm model folder with a config.json ({error!r}). "
            f"For the weights of a catalogue encoder, use --encoder NAME --weights {folder}."
        ) from error
    if not timm.is_model(spec.architecture):
        raise InputError(f"{folder}: timm has no architecture '{spec.architecture}'.")
    if (file := weights.find_local(spec, folder, alone=True)) is None:
        raise InputError(f"{folder} has no {' or '.join(spec.files)}.")
    short = hashlib.sha256(text + weights.digest(file).encode()).hexdigest()[:8]
    return replace(spec, name=f"{re.sub(r'[^A-Za-z0-9_.]', '-', folder.name).lstrip('.')}-{short}", files=(str(file),))


def _timm_spec(name: str, architecture: str, arguments: dict[str, Any], data: dict[str, Any]) -> EncoderSpec:
    """timm's published transform and the model's own pooling. ViTs run at 224 px unless their arguments say so."""
    import timm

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
