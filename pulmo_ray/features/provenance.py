"""What a store knows of an encoder that came from a folder: where that was, and which slides it was pretrained on."""

from dataclasses import dataclass

from pulmo_ray.base import storage
from pulmo_ray.base.documents import read_document, write_document
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import Recipe, Seen
from pulmo_ray.features.store import Store

FORMAT = 1


@dataclass(frozen=True)
class Provenance:
    folder: str | None = None
    seen: Seen | None = None


def _url(store: Store, recipe: Recipe) -> str:
    return storage.join(store.url, "encoders", f"{recipe.encoder}.json")


def write_provenance(store: Store, recipe: Recipe, folder: str, seen: Seen | None) -> None:
    write_document(_url(store, recipe), FORMAT, folder=folder, seen=seen and seen.as_lists())


def read_provenance(store: Store, recipe: Recipe) -> Provenance:
    if document := read_document(url := _url(store, recipe), FORMAT):
        return Provenance(document["folder"], document["seen"] and Seen(**document["seen"]))
    if recipe.pretrained:
        raise InputError(f"{url}, which lists the slides seen in pretraining, is missing or damaged. Extract again.")
    return Provenance()
