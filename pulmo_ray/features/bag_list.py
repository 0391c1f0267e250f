"""bags.json: which slides each sample of a result was made of, and where their features and the model are."""

import os
from collections.abc import Sequence

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, read_document
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import Record

BAG_LIST = "bags.json"
FORMAT = Format(1, checksum_since=1)


class BagList(Record):
    """The content of the file.

    Attributes:
        bags: Each sample's slides.
        store: Paths of the feature store, the likeliest first.
        encoder: The name of the features in that store.
        model: Paths of the model folder, likewise.
        fold: The one fold that predicted, where that was asked for.
    """

    bags: dict[str, list[str]]
    store: list[str]
    encoder: str
    model: list[str]
    fold: int | None = None


def _paths(url: str, folder: str) -> list[str]:
    """Name a place from the result's folder as well, for when the two are moved together."""
    if storage.is_remote(url) or storage.is_remote(folder):
        return [url.removeprefix(f"{folder}/")]
    return [os.path.relpath(url, folder), url]


def bag_list_file(
    folder: str, samples: pd.DataFrame, store: str, encoder: str, model: str, fold: int | None = None
) -> bytes:
    bags = dict(zip(samples["sample_id"], map(list, samples["slides"]), strict=True))
    listed = BagList(bags=bags, store=_paths(store, folder), encoder=encoder, model=_paths(model, folder), fold=fold)
    return FORMAT.encode(listed.model_dump())


def read_bag_list(folder: str) -> BagList:
    """Read the file, with its paths made absolute."""
    if (document := read_document(url := storage.join(folder, BAG_LIST), FORMAT)) is None:
        raise InputError(f"{url} is damaged. Run the command that wrote it again; its finished work is kept.")

    def absolute(paths: Sequence[str]) -> list[str]:
        return [storage.beside(url, path) for path in paths]

    return BagList(**document | {name: absolute(document[name]) for name in ("store", "model")})
