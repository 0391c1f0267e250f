"""What a store knows of an encoder that came from a folder: where that was, and which slides it was pretrained on."""

from contextlib import suppress
from dataclasses import dataclass

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, read_document, write_document
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import PretrainingSlides, Recipe
from pulmo_ray.features.store import Store

FORMAT = Format(1)


@dataclass(frozen=True)
class Provenance:
    folder: str | None = None
    seen: PretrainingSlides | None = None
    pretrained_on: tuple[str, ...] = ()


def _url(store: Store, recipe: Recipe) -> str:
    return storage.join(store.url, "encoders", f"{recipe.encoder}.json")


def write_provenance(store: Store, recipe: Recipe, provenance: Provenance) -> None:
    seen = provenance.seen and provenance.seen.as_lists()
    write_document(
        _url(store, recipe), FORMAT, folder=provenance.folder, seen=seen, pretrained_on=provenance.pretrained_on
    )


def read_provenance(store: Store, recipe: Recipe) -> Provenance:
    if document := read_document(url := _url(store, recipe), FORMAT):
        with suppress(ValueError, KeyError, TypeError):
            seen = PretrainingSlides(**document["seen"]) if recipe.pretrained or document["seen"] else None
            return Provenance(document["folder"], seen, tuple(document.get("pretrained_on", ())))
    if recipe.pretrained:
        raise InputError(f"{url}, which lists the slides seen in pretraining, is missing or damaged. Extract again.")
    return Provenance()
