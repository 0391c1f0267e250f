"""The models of a prediction, checked before any slide is opened."""

from dataclasses import dataclass
from functools import cached_property

from pulmo_ray.base import storage
from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.names import short_names
from pulmo_ray.base.records import DecisionRule, Recipe, with_tile_size_of
from pulmo_ray.cohort.overlap import Roster
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.mil.card import ModelCard, read_folder


@dataclass(frozen=True)
class Frozen:
    """`folds` has the file of each fold that is used. `name` is its subfolder, and empty for a lone model."""

    name: str
    url: str
    card: ModelCard
    folds: dict[int, bytes]

    @property
    def rule(self) -> DecisionRule:
        return self.card.rule_of(min(self.folds) if len(self.folds) == 1 else None)

    @cached_property
    def roster(self) -> Roster:
        """Whom and what these folds were fitted on."""
        patients, contents = (
            {mark for mark, folds in marks.items() if not self.folds.keys().isdisjoint(folds)}
            for marks in (self.card.patients, self.card.fingerprints)
        )
        return Roster(patients, contents, self.card.salt)

    @cached_property
    def key(self) -> str:
        return key_for([self.card.weights[fold] for fold in self.folds], self.card.settings)

    def path(self, *names: str) -> str:
        """Within the output folder."""
        return "/".join(filter(None, [self.name, *names]))


def read_models(config: PredictConfig) -> list[Frozen]:
    # A run's folder is taken to mean its model.
    urls = [
        inner if storage.stat(storage.join(inner := storage.join(url, "model"), "model.json")) else url
        for url in config.model
    ]
    urls = list(dict.fromkeys(urls))
    names = [""]
    if len(urls) > 1:
        names = short_names([storage.join(url.removesuffix("/model"), "model") for url in urls])
        names = [name.replace("/", "-").lstrip(".-") for name in names]
        taken = ["", "stores", *(name.casefold() for name in names)]
        names = [name if taken.count(name.casefold()) == 1 else f"{name}-{n}" for n, name in enumerate(names, 1)]
    models = []
    for name, url in zip(names, urls, strict=True):
        card, files = read_folder(url)
        if config.fold is not None and config.fold >= len(files):
            raise InputError(f"--fold {config.fold}: {url} has the folds 0 to {len(files) - 1}.")
        models.append(Frozen(name, url, card, {k: data for k, data in enumerate(files) if config.fold in (None, k)}))
    return models


def require_recipe(model: Frozen, found: Recipe, where: str, config: PredictConfig) -> None:
    """The features must be made as the model's were, in all that is known of both."""
    wanted = model.card.recipe
    if found == wanted:
        return
    if not (wanted.is_unknown and found.is_unknown):
        if (wanted.is_unknown or found.is_unknown) and not config.assume_recipe:
            side = f"{model.url} was trained on" if wanted.is_unknown else f"{where} holds"
            raise InputError(
                f"{side} imported features, whose recipe is unknown. If both sides have the same weights, tile size "
                "and preprocessing, say so with --assume-recipe."
            )
    elif not config.assume_recipe:
        wanted.require_same(
            with_tile_size_of(wanted, found), where, f"{model.url} cannot use them, unless you give --assume-recipe."
        )
    ours, theirs = dict(wanted), dict(found)
    unknown = {name for name in ours if None in (ours[name], theirs[name])} | {"imported_from", "pretrained"}
    if wanted.tiling and found.tiling:
        unknown.discard("tile_um")
    # Other tools state the tile's size in pixels of a nominal magnification.
    elif wanted.tile_um and found.tile_um and abs(wanted.tile_um / found.tile_um - 1) <= 0.1:
        unknown.add("tile_um")
    if (config.encoder and config.assume_recipe) or (wanted.weights and wanted.weights == found.weights):
        unknown.add("encoder")
    assumed = wanted.model_copy(update={name: theirs[name] for name in unknown})
    assumed.require_same(found, where, f"{model.url} cannot use them. Predict from the slides, or with its weights.")
