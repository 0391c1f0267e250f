"""Extract each model's features from slides, under the model's own recipe."""

from pulmo_ray.base import storage
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.encoders.resolve import resolve_by_name
from pulmo_ray.features.bags import slide_contents, usable_shards
from pulmo_ray.features.store import Store
from pulmo_ray.inference.feature_index import FeatureIndex
from pulmo_ray.inference.models import TrainedModel
from pulmo_ray.inference.recipes import encoder_name, recipe_for
from pulmo_ray.pipelines.extract.extraction import Extraction


class FromSlides:
    """Models of one recipe share a store, and all share a decode wherever their tiles are the same."""

    def __init__(self, models: list[TrainedModel], config: PredictConfig) -> None:
        self.extraction, self._has_labels = Extraction(config), bool(config.labels)
        self.indexes: dict[str, FeatureIndex] = {}
        self._shared: dict[str, FeatureIndex] = {}
        names = {model.name: encoder_name(model, config) for model in models}
        encoders = resolve_by_name(list(names.values()), config.weights)
        for model in models:
            encoder = encoders[names[model.name]]
            recipe = recipe_for(model, encoder, config)
            key = f"{recipe.encoder}-{format_1_key(recipe.unversioned)[:8]}"
            if key not in self._shared:
                store = Store(storage.join(config.out, "stores", key))
                self.extraction.add(key, encoder, recipe, store)
                self._shared[key] = FeatureIndex(store.url, recipe.encoder, encoder.seen, encoder.spec.pretrained_on)
            self.indexes[model.name] = self._shared[key]

    def add_to_indexes(self, slide_ids: list[str]) -> None:
        """Add slides that have been extracted to `indexes`."""
        for key, index in self._shared.items():
            ledger = self.extraction.ledgers[key]
            listed = ledger.store.shards(ledger.encoder).get(ledger.encoder, {})
            for name in ledger.entries.keys() & slide_ids:
                entry = index.entries[name] = ledger.entries[name]
                index.files.pop(name, None)
                if entry.status == "done" and entry.shard:
                    index.files[name] = listed[name]
            if self._has_labels and index.files:
                infos, _ = usable_shards(ledger.store, ledger.encoder, index.files)
                index.contents = slide_contents(index.files, infos)
