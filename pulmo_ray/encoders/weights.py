"""Find an encoder's weights, on the hub or in a local folder, without importing torch."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.outcome import say
from pulmo_ray.encoders.catalogue import EncoderSpec


def find_local(spec: EncoderSpec, where: Path, alone: bool) -> Path | None:
    """Look in a subfolder named as the encoder or as its repository. If it is the only encoder, look in `where` too."""
    if where.is_file():
        return where if alone else None
    folders = [where / spec.name, where / (spec.repo or spec.name).rpartition("/")[2], *([where] if alone else [])]
    return next((folder / name for folder in folders for name in spec.files if (folder / name).is_file()), None)


def find_cached(spec: EncoderSpec) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    names = [f"{spec.subfolder}/{name}".lstrip("/") for name in spec.files]
    found = [try_to_load_from_cache(spec.repo, name, repo_type=spec.repo_type) for name in names] if spec.repo else []
    return next((Path(path) for path in found if isinstance(path, str)), None)


def fetch(spec: EncoderSpec, dry_run: bool = False) -> Path:
    """The hub's weights. A cached copy is used without asking for a newer one, so that a store can be resumed."""
    if cached := find_cached(spec):
        return cached
    local = f"or pass a folder that holds {' or '.join(spec.files)} with --weights"
    if spec.repo is None:
        raise InputError(
            f"{spec.name} is not on the hub. Request {spec.files[0]} from its authors; then use --weights."
        )
    from huggingface_hub import errors, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    page = f"https://huggingface.co/{'datasets/' * (spec.repo_type == 'dataset')}{spec.repo}"
    place: dict[str, Any] = {"subfolder": spec.subfolder or None, "repo_type": spec.repo_type}
    if not dry_run and not spec.files[0].endswith(".json"):
        say(f"Downloading the weights of {spec.name} from {page}, into Hugging Face's cache.")
    for name in spec.files:
        try:
            if dry_run:
                return Path(hf_hub_download(spec.repo, name, dry_run=True, **place).local_path)
            return Path(hf_hub_download(spec.repo, name, **place))
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # The hub's client wraps a refusal in several ways.
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is not None and response.status_code in (401, 403, 404):
                raise InputError(
                    f"No access to the weights of {spec.name}. Accept the terms at {page}, then run `hf auth login` "
                    f"or set HF_TOKEN; {local}."
                ) from error
            cause = str(error).partition("\n")[0]
            raise InputError(f"Cannot download {spec.name} from {page} ({cause}). Try again, {local}.") from error
    raise InputError(f"{page} has no {' or '.join(spec.files)}. Download the weights yourself, and use --weights.")


def stated_digest(path: Path) -> str | None:
    """Return the SHA-256 that the hub states for a large file, by which its cache names it."""
    real = path.resolve()
    return real.name if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name) else None


def hash_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(path: Path) -> str:
    """Return a file's SHA-256. Taking the hub's word for it saves reading gigabytes."""
    return stated_digest(path) or hash_file(path)


def hash_tensors(state: dict[str, Any]) -> str:
    """Hash tensors' sorted names, shapes and values. Batch counters play no part, and only some files have them."""
    total = hashlib.sha256()
    for name in sorted(name for name in state if not name.endswith("num_batches_tracked")):
        total.update(f"{name} {list(state[name].shape)}".encode())
        total.update(state[name].detach().cpu().float().contiguous().flatten().numpy().data)
    return total.hexdigest()


def tensor_digest(path: Path) -> str:
    """Hash the tensors in a file. That is done once, and kept under the file's own hash."""
    kept = str(cache_home() / "tensor-digests" / digest(path))
    if not (found := storage.read_if_there(kept).decode()):
        from pulmo_ray.base.checkpoints import read_checkpoint

        found = hash_tensors(read_checkpoint(path, "model", "state_dict", "teacher"))
        storage.write(kept, found.encode())
    return found
