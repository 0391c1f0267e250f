"""Where each model's features are."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.records import PretrainingSlides, Recipe
from pulmo_ray.base.storage import File
from pulmo_ray.cohort.overlap import Contents
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.features.bags import slide_contents, usable_shards
from pulmo_ray.features.ledger import Entry, read_ledger
from pulmo_ray.features.provenance import read_provenance
from pulmo_ray.features.store import Store
from pulmo_ray.inference.models import TrainedModel
from pulmo_ray.inference.recipes import require_recipe
from pulmo_ray.inference.stores import archives_of, select_shards


@dataclass
class FeatureIndex:
    """One encoder's shards in a store, by slide id.

    `entries` also tell of the slides that have no features, and where each slide was.
    `contents` are read only where there are labels. `archives` are those that the encoder was pretrained on.
    """

    store: str = ""
    encoder: str = ""
    seen: PretrainingSlides | None = None
    archives: Sequence[str] = ()
    files: dict[str, File] = field(default_factory=dict)
    contents: Contents = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)


def is_store(url: str) -> bool:
    return not storage.stat(url) and bool(Store(url).shards())


def from_store(models: list[TrainedModel], config: PredictConfig, only: set[str] | None) -> dict[str, FeatureIndex]:
    """Find the features of each model, by its name."""
    store, read = Store(config.slides), dict[str, tuple[Recipe, FeatureIndex]]()
    shards, indexes = select_shards(store.url, [config.encoder] if config.encoder else [], only), {}
    for model in models:
        name = model.card.recipe.encoder
        if name not in shards and len(shards) > 1:
            raise InputError(
                f"{store.url} has no features of {name}, which {model.url} needs, only {format_list(shards)}."
            )
        name = name if name in shards else next(iter(shards))
        if name not in read:
            infos, _ = usable_shards(store, name, shards[name])
            recipe = next(iter(infos.values())).recipe
            entries = {s: entry for s, entry in read_ledger(store, name)[1].items() if only is None or s in only}
            files, origin = {slide: shards[name][slide] for slide in infos}, read_provenance(store, recipe)
            contents = slide_contents(files, infos) if config.labels else {}
            archives = archives_of(recipe, origin)
            read[name] = recipe, FeatureIndex(store.url, name, origin.seen, archives, files, contents, entries)
        require_recipe(model, read[name][0], store.url, config)
        indexes[model.name] = read[name][1]
    return indexes
