"""The models of a prediction, checked before any slide is opened."""

from dataclasses import dataclass
from functools import cached_property

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, key_for, read_document
from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.names import is_file_name, short_names
from pulmo_ray.base.records import DecisionRule, Fusion
from pulmo_ray.cohort.overlap import Roster
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.inference.fusion import columns_of
from pulmo_ray.mil.card import CARD, ModelCard, read_folder, read_reference
from pulmo_ray.mil.registry import aggregator_spec, code_version, find_aggregator
from pulmo_ray.tasks.registry import AnyTask

PANEL = "model/panel.json"
_PANEL_FORMAT = Format(1, checksum_since=1)


@dataclass(frozen=True)
class TrainedModel:
    """A model folder. `folds` has the file of each fold in use. `name` is its subfolder, and empty for a lone one."""

    name: str
    url: str
    card: ModelCard
    folds: dict[int, bytes]
    reference: bytes | None = None

    @property
    def task(self) -> AnyTask:
        return self.card.make_task()

    @property
    def rule(self) -> DecisionRule:
        return self.card.rule_of(min(self.folds) if len(self.folds) == 1 else None)

    @property
    def fusions(self) -> list[Fusion]:
        return [fusion for fold, fusion in enumerate(self.card.fusions) if fold in self.folds]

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
            weights=weights,
            reference=self.card.reference,
            settings=self.card.settings,
            code=code_version(self.card.aggregator),
            revision=aggregator_spec(self.card.aggregator).revision,
        )

    def path(self, *names: str) -> str:
        """Return a path within the output folder."""
        return "/".join(filter(None, [self.name, *names]))


def panel_file(folders: list[str]) -> bytes:
    """The content of the file that makes a panel's folder one model."""
    return _PANEL_FORMAT.encode({"targets": folders}, indent=1)


def _model_folders(url: str) -> list[str]:
    """A run's folder is taken to mean its model, and a panel's to mean the models of all its targets."""
    for run in (url, url.removesuffix("/model")):
        if storage.stat(listing := storage.join(run, PANEL)):
            targets = (read_document(listing, _PANEL_FORMAT) or {}).get("targets")
            if not targets or not all(map(is_file_name, targets)):
                raise InputError(f"{listing} is damaged. Copy it again, or train again.")
            return [storage.join(run, target, "model") for target in targets]
    inner = storage.join(url, "model")
    return [inner if storage.stat(storage.join(inner, CARD)) else url]


def read_models(config: PredictConfig) -> list[TrainedModel]:
    for aggregator in config.aggregator:
        find_aggregator(aggregator)
    urls = [model for url in config.model for model in _model_folders(url)]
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
        if card.fusions and not config.labels:
            raise InputError(
                f"{url} also takes {format_list(columns_of(card.fusions))}. Give a table of the slides, patients and "
                "those columns with --labels; or use the model_of_images beside it."
            )
        models.append(
            TrainedModel(
                name,
                url,
                card.with_code(),
                {k: data for k, data in enumerate(files) if config.fold in (None, k)},
                read_reference(url, card),
            )
        )
    return models
