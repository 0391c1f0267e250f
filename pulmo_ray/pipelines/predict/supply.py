"""Each model's features: found in a store, or extracted from slides under the model's recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pulmo_ray.base import storage
from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError, some
from pulmo_ray.base.records import Recipe, Seen
from pulmo_ray.base.storage import File
from pulmo_ray.cohort.overlap import Contents
from pulmo_ray.config.options import flag
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.config.slides import TilingOptions
from pulmo_ray.encoders.resolve import Encoder, is_folder, resolve_by_name
from pulmo_ray.features.bags import slide_contents, usable_shards
from pulmo_ray.features.ledger import Entry, read_ledger
from pulmo_ray.features.provenance import read_provenance
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.extract.extraction import Extraction, recipe_of
from pulmo_ray.pipelines.predict.models import Frozen, require_recipe
from pulmo_ray.pipelines.stores import archives_of, select_shards


@dataclass
class Supply:
    """By slide id. `entries` also tell of the slides that have no features, and where each slide was.

    `contents` are read only where there are labels. `archives` are those that the encoder was pretrained on.
    """

    seen: Seen | None = None
    archives: Sequence[str] = ()
    files: dict[str, File] = field(default_factory=dict)
    contents: Contents = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)


def is_store(url: str) -> bool:
    return not storage.stat(url) and bool(Store(url).shards())


def from_store(models: list[Frozen], config: PredictConfig, only: set[str] | None) -> dict[str, Supply]:
    """By model name."""
    store, read = Store(config.slides), dict[str, tuple[Recipe, Supply]]()
    shards, supplies = select_shards(store.url, [config.encoder] if config.encoder else [], only), {}
    for model in models:
        name = model.card.recipe.encoder
        if name not in shards and len(shards) > 1:
            raise InputError(f"{store.url} has no features of {name}, which {model.url} needs, only {some(shards)}.")
        name = name if name in shards else next(iter(shards))
        if name not in read:
            infos, _ = usable_shards(store, name, shards[name])
            recipe = next(iter(infos.values())).recipe
            entries = {s: entry for s, entry in read_ledger(store, name)[1].items() if only is None or s in only}
            files, origin = {slide: shards[name][slide] for slide in infos}, read_provenance(store, recipe)
            contents = slide_contents(files, infos) if config.labels else {}
            read[name] = recipe, Supply(origin.seen, archives_of(recipe, origin), files, contents, entries)
        require_recipe(model, read[name][0], store.url, config)
        supplies[model.name] = read[name][1]
    return supplies


class FromSlides:
    """Models of one recipe share a store, and all share a decode wherever their tiles are the same."""

    def __init__(self, models: list[Frozen], config: PredictConfig) -> None:
        self.extraction, self._has_labels = Extraction(config), bool(config.labels)
        self.supplies: dict[str, Supply] = {}
        self._shared: dict[str, Supply] = {}
        names = {model.name: _encoder_name(model, config) for model in models}
        encoders = resolve_by_name(list(names.values()), config.weights)
        for model in models:
            encoder = encoders[names[model.name]]
            recipe = _recipe(model, encoder, config)
            key = f"{recipe.encoder}-{key_for(recipe.unversioned)[:8]}"
            if key not in self._shared:
                self.extraction.add(key, encoder, recipe, Store(storage.join(config.out, "stores", key)))
                self._shared[key] = Supply(encoder.seen, encoder.spec.pretrained_on)
            self.supplies[model.name] = self._shared[key]

    def supply(self, slide_ids: list[str]) -> None:
        """Add slides that have been extracted to `supplies`."""
        for key, supply in self._shared.items():
            ledger = self.extraction.ledgers[key]
            listed = ledger.store.shards(ledger.encoder).get(ledger.encoder, {})
            for name in ledger.entries.keys() & slide_ids:
                entry = supply.entries[name] = ledger.entries[name]
                supply.files.pop(name, None)
                if entry.status == "done" and entry.shard:
                    supply.files[name] = listed[name]
            if self._has_labels and supply.files:
                infos, _ = usable_shards(ledger.store, ledger.encoder, supply.files)
                supply.contents = slide_contents(supply.files, infos)


def _encoder_name(model: Frozen, config: PredictConfig) -> str:
    recipe, folder = model.card.recipe, model.card.encoder_folder
    if recipe.is_unknown:
        require_recipe(model, Recipe(encoder=recipe.encoder), config.slides, config)
    elif not folder and not (recipe.imported_from and config.encoder):
        return recipe.encoder.replace("timm-", "timm:", 1) if is_folder(recipe.encoder) else recipe.encoder
    if not config.encoder and folder and not storage.list_files(folder):
        raise InputError(f"{model.url} needs the encoder that was at {folder}. Say where it is now with --encoder.")
    return config.encoder or folder or recipe.encoder


def _recipe(model: Frozen, encoder: Encoder, config: PredictConfig) -> Recipe:
    """The model's own, with the options filling in only what it leaves unknown."""
    wanted = model.card.recipe
    known = ({"tiling": wanted.tiling, "tile_um": wanted.tile_um} if wanted.tiling else {}) | (
        wanted.tissue.model_dump(exclude={"method"}) if wanted.tissue else {}
    )
    for name in known.keys() & config.model_fields_set & TilingOptions.model_fields.keys():
        if getattr(config, name) != known[name]:
            raise InputError(f"{flag(name)}: the recipe of {model.url} decides this, and has {known[name]}.")
    if not wanted.tiling and not config.tile_um:
        known["tile_um"] = wanted.tile_um
    if wanted.weights == encoder.digest:  # Its folder may have been renamed.
        encoder = replace(encoder, spec=replace(encoder.spec, name=wanted.encoder))
    recipe = recipe_of(encoder, config.model_copy(update=known))
    require_recipe(model, recipe, f"The encoder at {encoder.files[-1]}", config)
    if encoder.spec.width not in (None, model.card.width):
        raise InputError(f"{model.url} takes {model.card.width} values a tile, not {encoder.spec.name}'s.")
    return recipe
