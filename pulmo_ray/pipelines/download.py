"""`pulmo download`: names -> weights in the hub's cache, verified -> a folder for machines that are offline."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.checkpoints import read_checkpoint
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.hub_code import hub_model
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.plug_ins import require_trust
from pulmo_ray.config.slides import DownloadConfig
from pulmo_ray.crossval.grid import released_weights
from pulmo_ray.encoders import weights
from pulmo_ray.encoders.configs import CONFIG, PREPROCESSOR
from pulmo_ray.encoders.network import load_network
from pulmo_ray.encoders.resolve import is_folder, resolve_encoders
from pulmo_ray.mil.registry import AGGREGATORS


def run(config: DownloadConfig) -> Outcome:
    if config.out and storage.is_remote(config.out):
        raise InputError(f"{config.out}: --weights takes a folder on a disk, so give one of those.")
    rows, notes = [], []
    for name in dict.fromkeys(config.models):
        files = _files_of(name)
        if not files:
            notes.append(f"{name} is loaded by code from the hub, so it is in Hugging Face's cache alone. Copy that.")
        for folder, file in files:
            path = _copied(file, Path(config.out, folder, file.name)) if config.out else file
            rows.append(
                {"model": name, "path": str(path), "bytes": file.stat().st_size, "sha256": weights.digest(file)}
            )
    lines = [f"{row['model']}: {row['path']} is verified." for row in rows]
    lines += [f"On a machine that is offline, give --weights {config.out}"] if config.out else []
    return Outcome("\n".join(lines + notes), pd.DataFrame(rows))


def _verified(file: Path) -> Path:
    if weights.stated_digest(file) not in (None, weights.hash_file(file)):
        raise InputError(f"{file.resolve()} is not the file that the hub has. Delete it, and download again.")
    return file


def _files_of(name: str) -> list[tuple[str, Path]]:
    """Fetch a model's files and load them, and return each with the subfolder in which --weights looks for it."""
    if (aggregator := AGGREGATORS.get(name)) and aggregator.runs_hub_code and aggregator.repo:
        require_trust(name, aggregator.repo)
        hub_model(aggregator.repo)
        return []
    if aggregator and (file := released_weights(name, None)):
        read_checkpoint(_verified(file))
        return [(name, file)]
    if is_folder(name) and Path(name).is_dir():
        raise InputError(f"{name} is on this machine already. Copy the folder itself.")
    [encoder] = resolve_encoders([name])
    spec = encoder.spec
    if not encoder.files:
        return [(spec.name, _verified(weights.fetch(spec)))] if spec.architecture == "conch" else []
    files = list(zip(filter(None, [spec.base, spec.name]), map(_verified, encoder.files), strict=True))
    load_network(encoder)
    configs = (weights.find_cached(replace(spec, files=(file,))) for file in (CONFIG, PREPROCESSOR))
    return files + [(spec.name, file) for file in configs if file and name.startswith("hf:")]


def _copied(file: Path, target: Path) -> Path:
    wanted = weights.digest(file)
    if target.exists():
        if weights.hash_file(target) != wanted:
            raise InputError(f"{target} is another file, which would be overwritten. Delete it, or use another --out.")
        return target
    draft = Path(storage.draft_in(str(target.parent)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if weights.hash_file(shutil.copyfile(file, draft)) != wanted:
            raise InputError(f"The copy of {file} in {target.parent} differs from it. Check that disk.")
        return draft.replace(target)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()
