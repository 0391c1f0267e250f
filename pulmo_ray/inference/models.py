"""The models of a prediction, checked before any slide is opened."""

from dataclasses import dataclass
from functools import cached_property

from pulmo_ray.base import storage
from pulmo_ray.base.documents import key_for
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.names import short_names
from pulmo_ray.base.records import DecisionRule
from pulmo_ray.cohort.overlap import Roster
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.mil.card import ModelCard, read_folder
from pulmo_ray.mil.registry import AGGREGATORS
from pulmo_ray.tasks.registry import AnyTask


@dataclass(frozen=True)
class TrainedModel:
    """A model folder. `folds` has the file of each fold in use. `name` is its subfolder, and empty for a lone one."""

    name: str
    url: str
    card: ModelCard
    folds: dict[int, bytes]

    @property
    def task(self) -> AnyTask:
        return self.card.make_task()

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
        weights = [self.card.weights[fold] for fold in self.folds]
        return key_for(
            weights=weights, settings=self.card.settings, revision=AGGREGATORS[self.card.aggregator].revision
        )

    def path(self, *names: str) -> str:
        """Return a path within the output folder."""
        return "/".join(filter(None, [self.name, *names]))


def read_models(config: PredictConfig) -> list[TrainedModel]:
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
        models.append(
            TrainedModel(name, url, card, {k: data for k, data in enumerate(files) if config.fold in (None, k)})
        )
    return models
