"""From what the user typed after --encoder to a spec with its weights on disk."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.records import PretrainingSlides, Recipe, Transform
from pulmo_ray.config.slides import EncodeOptions
from pulmo_ray.encoders import adapters, weights
from pulmo_ray.encoders.catalogue import CATALOGUE, EncoderSpec

# An adapter's digest states its alpha unless it is this one. Stores hold such digests, so it must never change.
_UNSTATED_ALPHA = 16
_ALIASES = {"gigapath": "prov-gigapath", "uni2": "uni2-h", "uni2h": "uni2-h"}


@dataclass(frozen=True)
class Encoder:
    """`files` are the weights, followed by a LoRA checkpoint for each of `lora_alphas`.

    One that was pretrained here has `seen` slides.
    """

    spec: EncoderSpec
    files: tuple[Path, ...]
    digest: str
    folder: str | None = None
    seen: PretrainingSlides | None = None
    lora_alphas: tuple[float, ...] = ()


def store_name(name: str) -> str:
    """The folder in a store for a catalogue or timm name."""
    key = name.lower().replace("_", "-")
    key = _ALIASES.get(key, key)
    return key if key in CATALOGUE else name.replace("timm:", "timm-", 1)


def is_folder(name: str) -> bool:
    """Whether `name` can only be meant as a folder."""
    return not name.startswith("timm:") and store_name(name) not in CATALOGUE


def resolve_encoders(names: list[str], local: str | None = None) -> list[Encoder]:
    """In the order of `names`, each once."""
    return list({encoder.spec.name: encoder for encoder in resolve_by_name(names, local).values()}.values())


def resolve_by_name(names: list[str], local: str | None = None, must_use: bool = True) -> dict[str, Encoder]:
    """With `must_use`, a `local` folder that holds none of their weights is taken for a mistake."""
    records = {name: adapters.read_record(storage.absolute(name)) for name in names if is_folder(name)}
    plain = [name for name in dict.fromkeys(names) if not records.get(name)]
    found = (
        dict(zip(plain, _resolve_plain(plain, local, must_use and len(plain) == len(set(names))), strict=True))
        if plain
        else {}
    )
    found |= {name: _adapted(storage.absolute(name), record, local) for name, record in records.items() if record}
    return {name: found[name] for name in names}


def _adapted(folder: str, record: adapters.AdapterRecord, local: str | None) -> Encoder:
    is_there = record.base_location and Path(record.base_location).exists()
    base = resolve_by_name([record.base], record.base_location if is_there else local, must_use=False)[record.base]
    if base.digest != record.base_weights:
        raise InputError(f"{folder} was trained on other weights of {record.base} than {base.files[0]}. Use --weights.")
    file = adapters.local_weights(folder, record)
    alpha = adapters.read_alpha(folder)
    digest = f"{base.digest}+{record.weights}"
    if alpha != _UNSTATED_ALPHA:
        digest += f"@{alpha:g}"
    spec = replace(base.spec, name=_folder_name(folder.rpartition("/")[2], digest.encode()))
    return Encoder(
        spec,
        (*base.files, file),
        digest,
        folder,
        record.seen | (base.seen or PretrainingSlides()),
        (*base.lora_alphas, alpha),
    )


def _folder_name(name: str, content: bytes) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.]', '-', name).lstrip('.')}-{hashlib.sha256(content).hexdigest()[:8]}"


def _resolve_plain(names: list[str], local: str | None, must_use: bool) -> list[Encoder]:
    specs = [_spec(name) for name in names]
    where = Path(local).expanduser().absolute() if local else None
    if where and not where.exists():
        raise InputError(f"--weights {local}: no such file or folder on this machine.")
    needs = [[CATALOGUE[spec.base], spec] if spec.base else [spec] for spec in specs]
    found: dict[str, Path | None] = {}
    for part in (part for parts in needs for part in parts) if where else ():
        assert where
        alone = len(specs) == 1 and (where.is_dir() or part is specs[0])
        found[part.name] = weights.find_local(part, where, alone)
    if where and must_use and not any(found.values()):
        expected = ", ".join(f"{spec.name}/{Path(spec.files[0]).name}" for spec in specs)
        raise InputError(f"--weights {local} holds no weights for these encoders. Expected below it: {expected}.")
    encoders = []
    for name, spec, parts in zip(names, specs, needs, strict=True):
        files = tuple(_own_file(part) or found.get(part.name) or weights.fetch(part) for part in parts)
        folder = storage.absolute(name) if is_folder(name) else None
        alphas = (spec.lora_alpha,) if spec.lora_alpha else ()
        encoders.append(Encoder(spec, files, "+".join(map(weights.digest, files)), folder, lora_alphas=alphas))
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
    if storage.is_remote(name):
        raise InputError(f"{name} holds no finished adapter. Of folders in buckets, only those of `pretrain` are read.")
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

    if (folder / "tiles").is_dir():
        raise InputError(f"{folder} holds no finished adapter. Run `pulmo pretrain` again to finish it.")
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
    return replace(spec, name=_folder_name(folder.name, text + weights.digest(file).encode()), files=(str(file),))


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


def recipe_of(encoder: Encoder, options: EncodeOptions) -> Recipe:
    spec = encoder.spec
    return Recipe(
        encoder=spec.name,
        weights=encoder.digest,
        transform=spec.transform,
        pooling=spec.pooling,
        tiling=options.tiling,
        tile_um=options.field_of_view(spec.tile_um),
        tissue=options.tissue,
        pretrained=encoder.seen is not None,
        revision=spec.revision if spec.revision > 1 else None,
    )
