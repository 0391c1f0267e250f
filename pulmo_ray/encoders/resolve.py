"""From what the user typed after --encoder to a spec with its weights on disk."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.plug_ins import is_plug_in
from pulmo_ray.base.records import PretrainingSlides, Recipe
from pulmo_ray.config.slides import EncodeOptions
from pulmo_ray.encoders import adapters, weights
from pulmo_ray.encoders.catalogue import CATALOGUE, EncoderSpec
from pulmo_ray.encoders.configs import from_config, from_timm_name

# An adapter's digest states its alpha unless it is this one. Stores hold such digests, so it must never change.
_UNSTATED_ALPHA = 16
OTHER_FORMS = "timm:<name>, hf:<repo>, module:name, or a folder"
_ALIASES = {"gigapath": "prov-gigapath", "uni2": "uni2-h", "uni2h": "uni2-h"}


@dataclass(frozen=True)
class Encoder:
    """An encoder whose weights have been found.

    `files` are the weights, followed by a LoRA checkpoint for each of `lora_alphas`.

    One that was pretrained here has `seen` slides. `folder` is where it came from, or the name of its plug-in. One
    that was built by other people's code has its pickled `module`, and no files.
    """

    spec: EncoderSpec
    files: tuple[Path, ...]
    digest: str
    folder: str | None = None
    seen: PretrainingSlides | None = None
    lora_alphas: tuple[float, ...] = ()
    module: bytes | None = field(default=None, repr=False)

    @cached_property
    def tensors(self) -> str | None:
        """A hash of the weights that is the same however they were saved. `digest` is of their files."""
        parts = [*map(weights.tensor_digest, self.files), *(f"{alpha:g}" for alpha in self.lora_alphas)]
        return "+".join(parts) or None


def store_name(name: str) -> str:
    """The folder in a store for any name but a folder's."""
    if name.startswith("hf:") or is_plug_in(name):
        return name.replace(":", "-").replace("/", "--")
    key = name.lower().replace("_", "-")
    key = _ALIASES.get(key, key)
    return key if key in CATALOGUE else name.replace("timm:", "timm-", 1)


def typed_name(stored: str) -> str:
    """Turn a name in a store back into what --encoder takes."""
    if stored.startswith("hf-"):
        return stored.replace("-", ":", 1).replace("--", "/")
    return stored if stored in CATALOGUE else stored.replace("timm-", "timm:", 1)


def is_folder(name: str) -> bool:
    """Whether `name` can only be meant as a folder."""
    return not name.startswith(("timm:", "hf:")) and not is_plug_in(name) and store_name(name) not in CATALOGUE


def resolve_encoders(names: list[str], local: str | None = None) -> list[Encoder]:
    """Find encoders and their weights, in the order of `names`, each once."""
    return list({encoder.spec.name: encoder for encoder in resolve_by_name(names, local).values()}.values())


def resolve_by_name(names: list[str], local: str | None = None, must_use: bool = True) -> dict[str, Encoder]:
    """Find the encoder that each name means.

    With `must_use`, a `local` folder that holds none of their weights is taken for a mistake.
    """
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
    if base.digest != record.base_weights and base.tensors != record.base_tensors:
        raise InputError(f"{folder} was trained on other weights of {record.base} than {base.files[0]}. Use --weights.")
    file = adapters.local_weights(folder, record)
    alpha = adapters.read_alpha(folder)
    digest = f"{record.base_weights}+{record.weights}"
    if alpha != _UNSTATED_ALPHA:
        digest += f"@{alpha:g}"
    spec = replace(base.spec, name=_folder_name(folder.rpartition("/")[2], digest.encode()), tile_um=record.tile_um)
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
    where = Path(local).expanduser().absolute() if local else None
    if where and not where.exists():
        raise InputError(f"--weights {local}: no such file or folder on this machine.")
    specs = [_spec(name, where) for name in names]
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
        if not spec.architecture or spec.needs_its_makers_code:
            encoders.append(_built(name, spec, found.get(spec.name)))
            continue
        files = tuple(_own_file(part) or found.get(part.name) or weights.fetch(part) for part in parts)
        folder = storage.absolute(name) if is_folder(name) else None
        alphas = (spec.lora_alpha,) if spec.lora_alpha else ()
        encoders.append(Encoder(spec, files, "+".join(map(weights.digest, files)), folder, lora_alphas=alphas))
    return encoders


def _built(name: str, spec: EncoderSpec, local: Path | None) -> Encoder:
    from pulmo_ray.encoders.foreign_code import build_conch, build_plug_in

    if is_plug_in(name):
        built = build_plug_in(name, spec.name)
    else:
        built = build_conch(spec, local or weights.fetch(spec) if spec.architecture == "conch" else None)
    return Encoder(built.spec, (), built.digest, name if is_plug_in(name) else None, module=built.module)


def _own_file(spec: EncoderSpec) -> Path | None:
    return Path(spec.files[0]) if Path(spec.files[0]).is_absolute() else None


def _spec(name: str, local: Path | None) -> EncoderSpec:
    if name.startswith("timm:"):
        return from_timm_name(name.removeprefix("timm:"))
    if name.startswith("hf:"):
        return _from_hub(name, local)
    if is_plug_in(name):
        return EncoderSpec(name=store_name(name), architecture="")
    if store_name(name) in CATALOGUE:
        return CATALOGUE[store_name(name)]
    if (folder := Path(name).expanduser().resolve()).is_dir():
        return _from_folder(folder)
    if storage.is_remote(name):
        raise InputError(f"{name} holds no finished adapter. Of folders in buckets, only those of `pretrain` are read.")
    raise InputError(f"Unknown encoder '{name}'. {suggest(name, CATALOGUE)} Also accepted: {OTHER_FORMS}.")


def _from_hub(name: str, local: Path | None) -> EncoderSpec:
    place = EncoderSpec(name=store_name(name), architecture="", repo=name.removeprefix("hf:"))

    def find(file: str) -> Path:
        wanted = replace(place, files=(file,))
        return (local and local.is_dir() and weights.find_local(wanted, local, alone=False)) or weights.fetch(wanted)

    return replace(from_config(place.name, name, find), repo=place.repo)


def _from_folder(folder: Path) -> EncoderSpec:
    """Read a model as timm or transformers saves it: config.json beside the weights."""
    if (folder / "tiles").is_dir():
        raise InputError(f"{folder} holds no finished adapter. Run `pulmo pretrain` again to finish it.")
    read: list[Path] = []

    def find(file: str) -> Path:
        read.append(folder / file)
        return read[-1]

    spec = from_config(folder.name, str(folder), find)
    if (file := weights.find_local(spec, folder, alone=True)) is None:
        raise InputError(f"{folder} has no {' or '.join(spec.files)}.")
    content = b"".join(map(Path.read_bytes, read)) + weights.digest(file).encode()
    return replace(spec, name=_folder_name(folder.name, content), files=(str(file),))


def recipe_of(encoder: Encoder, options: EncodeOptions, earlier: Recipe | None = None) -> Recipe:
    """Make the recipe of an extraction. It keeps the tile size of `earlier` features, unless another is asked for."""
    spec = encoder.spec
    recipe = Recipe(
        encoder=spec.name,
        weights=encoder.digest,
        tensors=encoder.tensors,
        transform=spec.transform,
        pooling=spec.pooling,
        tiling=options.tiling,
        tile_um=options.field_of_view((earlier and earlier.tile_um) or spec.tile_um),
        tissue=options.tissue,
        pretrained=encoder.seen is not None,
        revision=spec.revision if spec.revision > 1 else None,
    )
    return recipe.naming_weights_as(earlier)
