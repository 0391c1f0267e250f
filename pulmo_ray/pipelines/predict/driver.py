"""The stages of a prediction, in order."""

from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.outcome import Outcome, none_usable
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.evaluation.staging import STAGES, require_stageable
from pulmo_ray.features.bag_list import BAG_LIST
from pulmo_ray.inference.cache import ANSWERS, PredictionCache
from pulmo_ray.inference.feature_index import FeatureIndex, from_store, is_store
from pulmo_ray.inference.models import TrainedModel, read_models
from pulmo_ray.inference.results import predictions_of, slide_states, write_predictions
from pulmo_ray.inference.samples import labelled, single_slides
from pulmo_ray.inference.scoring import Scorer, passed_on
from pulmo_ray.pipelines.predict.from_slides import FromSlides
from pulmo_ray.pipelines.predict.watch import watch
from pulmo_ray.pipelines.runtime.nodes import find_workers
from pulmo_ray.pipelines.runtime.paths import require_shared, require_visible
from pulmo_ray.pipelines.runtime.resources import readers_alone
from pulmo_ray.pipelines.runtime.session import is_cluster, is_in_process, one_session, put_shared, ray_session
from pulmo_ray.pipelines.runtime.stream import stream
from pulmo_ray.report.page import page_files
from pulmo_ray.slides.sources import find_slides, require_distinct
from pulmo_ray.stats.predictions import Predictions

STATE = (ANSWERS, "stores")
_FEW_SCORES = 32


@dataclass(frozen=True)
class Predicted:
    """The result of a prediction. `predictions` are the first model's, and `notes` those in the outcome's summary."""

    outcome: Outcome
    predictions: Predictions
    notes: list[str]


def run(config: PredictConfig) -> Outcome:
    models = read_models(config)
    if storage.identity(config.out) == storage.identity(config.slides):
        raise InputError(f"{config.out} holds the slides. Use another --out.")
    if config.watch and is_store(config.slides):
        raise InputError(f"--watch looks for new slides, and {config.slides} is a feature store.")
    results = result_files(models)
    for model in models if config.stage else ():
        require_stageable(model.task.classes, config)
        results.append(model.path(STAGES))
    with output_folder(config.out, "predict", results, STATE) as output, one_session():
        return watch(models, config, output) if config.watch else predict(models, config, output).outcome


def result_files(models: list[TrainedModel]) -> list[str]:
    own = (model.path(name) for model in models for name in ("predictions.csv", BAG_LIST))
    return ["slides.csv", "timings.csv", *page_files(), *own]


def predict(
    models: list[TrainedModel], config: PredictConfig, output: Output, only: set[str] | None = None
) -> Predicted:
    """Predict slides or a store. Of a store, `only` some slides may be meant."""
    if is_store(config.slides):
        cache, notes = PredictionCache(models, from_store(models, config, only), config, output), list[str]()
        _reserve_pictures(models, {name for s in cache.indexes.values() for name in s.files}, config, output)
    else:
        cache, notes = _extract(models, config, output)
    samples = {model.name: _samples(model, cache.indexes[model.name], config, notes) for model in models}
    if asked := cache.ask(samples):
        _score(cache, config, len(asked) * len(models) <= _FEW_SCORES)
    outcome = write_predictions(cache, samples, notes)
    if outcome.failures and not (slide_states(cache)["status"] == "done").any():
        raise none_usable(outcome.failures, output.path("slides.csv"))
    return Predicted(outcome, predictions_of(models[0], samples[models[0].name], cache), notes)


def _reserve_pictures(models: list[TrainedModel], slide_ids: set[str], config: PredictConfig, output: Output) -> None:
    if not config.no_heatmaps:
        patterns = (
            "heatmaps/{}.png",
            "heatmaps/{}.geojson",
            "top_tiles/{}.jpg",
            "foci/{}.geojson",
            "attention/{}.parquet",
        )
        output.reserve(m.path(pattern.format(name)) for m in models for name in slide_ids for pattern in patterns)


def _extract(models: list[TrainedModel], config: PredictConfig, output: Output) -> tuple[PredictionCache, list[str]]:
    sources, notes = find_slides(config)
    require_distinct(sources, config.slides)
    slides = FromSlides(models, config)
    if config.labels:  # Refuses at once what it can, and spares the slides that have no label.
        listed = FeatureIndex(contents={source.slide_id: [source.slide_id] for source in sources})
        wanted = {s for model in models for bag in labelled(model, config, listed)[0]["slides"] for s in bag}
        if spare := [source.slide_id for source in sources if source.slide_id not in wanted]:
            notes.append(f"{pluralize(len(spare), 'slide has', 'slides have')} no row to use: {format_list(spare, 3)}.")
        sources = [source for source in sources if source.slide_id in wanted]
    _reserve_pictures(models, {source.slide_id for source in sources}, config, output)
    if is_cluster(config.address):
        with ray_session(config.address):
            find_workers(config.device)
            require_shared(config.out)
    slides.extraction.run(sources)
    slides.add_to_indexes([source.slide_id for source in sources])
    cache = PredictionCache(models, slides.indexes, config, output)
    cache.seconds |= {name: dict(seconds) for name, seconds in slides.extraction.seconds.items()}
    return cache, notes


def _samples(model: TrainedModel, index: FeatureIndex, config: PredictConfig, notes: list[str]) -> pd.DataFrame:
    if not config.labels or not index.files:
        return single_slides(index.files)
    samples, remarks = labelled(model, config, index)
    notes += remarks
    return samples


def _score(cache: PredictionCache, config: PredictConfig, is_small: bool) -> None:
    """Score the bags that have no answer yet.

    On CPUs this runs as tasks, whose workers have mostly imported torch already.
    """
    with ray_session(config.address, is_small):
        device = find_workers(config.device).device
        require_visible(file for index in cache.indexes.values() for file in index.files.values())
        scorer, layout = Scorer.of(list(cache.models.values()), device, config, put_shared), readers_alone(False)
        if is_in_process():
            cache.collect(lambda asked: map(scorer.answer, asked()))
        elif device == "cpu":
            cache.collect(partial(stream, read=scorer.results, layout=layout))
        else:
            layout = replace(layout, encoders=None, cpus=0.5, gpus=0.25, readers=1, reader_cpus=0.25)
            cache.collect(partial(stream, read=passed_on, layout=layout, make_actor=scorer.warmed))
