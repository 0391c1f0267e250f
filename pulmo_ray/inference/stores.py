"""Find in a store the features of the encoders that the user names."""

from pathlib import Path

from pulmo_ray.base import storage
from pulmo_ray.base.records import Recipe
from pulmo_ray.base.storage import File
from pulmo_ray.encoders.catalogue import pretraining_archives
from pulmo_ray.encoders.resolve import is_folder, resolve_encoders, store_name
from pulmo_ray.features.provenance import Provenance
from pulmo_ray.features.store import Store


def select_shards(url: str, encoders: list[str], only: set[str] | None = None) -> dict[str, dict[str, File]]:
    """List the shards of the encoders named, as `extract` takes them or as the store has them; or else of all."""
    store = Store(url)
    found = store.select(None)

    def stored(name: str) -> str:
        is_path = is_folder(name) and name not in found and (storage.is_remote(name) or Path(name).is_dir())
        return resolve_encoders([name])[0].spec.name if is_path else store_name(name)

    names = [stored(name) for name in encoders]
    found = {name: found.get(name) or store.select(name)[name] for name in names} or found
    return {name: {s: file for s, file in files.items() if only is None or s in only} for name, files in found.items()}


def archives_of(recipe: Recipe, provenance: Provenance) -> list[str]:
    """List the public archives that the encoder of these features was pretrained on."""
    return sorted({*provenance.pretrained_on, *pretraining_archives(recipe.encoder, recipe.imported_from or "")})
