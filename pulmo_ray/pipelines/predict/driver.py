"""The stages of a prediction, in order."""

from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, many, some
from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.outcome import Outcome, none_usable
from pulmo_ray.base.predictions import Predictions
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.pipelines.predict.answers import ANSWERS, Answers
from pulmo_ray.pipelines.predict.models import Frozen, read_models
from pulmo_ray.pipelines.predict.results import predictions_of, slide_table, write_results
from pulmo_ray.pipelines.predict.samples import labelled, single_slides
from pulmo_ray.pipelines.predict.supply import FromSlides, Supply, from_store, is_store
from pulmo_ray.pipelines.predict.watch import watch
from pulmo_ray.pipelines.predict.workers import Scorer, passed_on
from pulmo_ray.pipelines.runtime.nodes import find_workers
from pulmo_ray.pipelines.runtime.paths import require_shared, require_visible
from pulmo_ray.pipelines.runtime.resources import readers_alone
from pulmo_ray.pipelines.runtime.session import is_cluster, one_session, ray_session
from pulmo_ray.pipelines.runtime.stream import stream
from pulmo_ray.report.page import page_files
from pulmo_ray.slides.sources import find_slides, require_distinct

STATE = (ANSWERS, "stores")


@dataclass(frozen=True)
class Predicted:
    """`predictions` are the first model's, and `notes` those in the outcome's summary."""

    outcome: Outcome
    predictions: Predictions
    notes: list[str]


def run(config: PredictConfig) -> Outcome:
    models = read_models(config)
    if storage.identity(config.out) == storage.identity(config.slides):
        raise InputError(f"{config.out} holds the slides. Use another --out.")
    if config.watch and is_store(config.slides):
        raise InputError(f"--watch looks for new slides, and {config.slides} is a feature store.")
    with output_folder(config.out, "predict", result_files(models), STATE) as output, one_session():
        return watch(models, config, output) if config.watch else predict(models, config, output).outcome


def result_files(models: list[Frozen]) -> list[str]:
    return ["slides.csv", "timings.csv", *page_files(), *(model.path("predictions.csv") for model in models)]


def predict(models: list[Frozen], config: PredictConfig, output: Output, only: set[str] | None = None) -> Predicted:
    """Of a store, `only` some slides may be meant."""
    if is_store(config.slides):
        answers, notes = Answers(models, from_store(models, config, only), config, output), list[str]()
        _reserve_pictures(models, {name for s in answers.supplies.values() for name in s.files}, config, output)
    else:
        answers, notes = _extract(models, config, output)
    samples = {model.name: _samples(model, answers.supplies[model.name], config, notes) for model in models}
    if answers.ask(samples):
        _score(answers, config)
    outcome = write_results(answers, samples, notes)
    if outcome.failures and not (slide_table(answers)["status"] == "done").any():
        raise none_usable(outcome.failures, output.path("slides.csv"))
    return Predicted(outcome, predictions_of(models[0], samples[models[0].name], answers), notes)


def _reserve_pictures(models: list[Frozen], slide_ids: set[str], config: PredictConfig, output: Output) -> None:
    if not config.no_heatmaps:
        patterns = ("heatmaps/{}.png", "heatmaps/{}.geojson", "top_tiles/{}.jpg")
        output.reserve(m.path(pattern.format(name)) for m in models for name in slide_ids for pattern in patterns)


def _extract(models: list[Frozen], config: PredictConfig, output: Output) -> tuple[Answers, list[str]]:
    sources, notes = find_slides(config)
    require_distinct(sources, config.slides)
    slides = FromSlides(models, config)
    if config.labels:  # Refuses at once what it can, and spares the slides that have no label.
        listed = Supply(contents={source.slide_id: [source.slide_id] for source in sources})
        wanted = {s for model in models for bag in labelled(model, config, listed)[0]["slides"] for s in bag}
        if spare := [source.slide_id for source in sources if source.slide_id not in wanted]:
            notes.append(f"{many(len(spare), 'slide has', 'slides have')} no row to use: {some(spare, 3)}.")
        sources = [source for source in sources if source.slide_id in wanted]
    _reserve_pictures(models, {source.slide_id for source in sources}, config, output)
    if is_cluster(config.address):
        with ray_session(config.address):
            find_workers(config.device)
            require_shared(config.out)
    slides.extraction.run(sources)
    slides.supply([source.slide_id for source in sources])
    answers = Answers(models, slides.supplies, config, output)
    answers.seconds |= {name: dict(seconds) for name, seconds in slides.extraction.seconds.items()}
    return answers, notes


def _samples(model: Frozen, supply: Supply, config: PredictConfig, notes: list[str]) -> pd.DataFrame:
    if not config.labels or not supply.files:
        return single_slides(supply.files)
    samples, remarks = labelled(model, config, supply)
    notes += remarks
    return samples


def _score(answers: Answers, config: PredictConfig) -> None:
    """On CPUs this runs as tasks, whose workers have mostly imported torch already."""
    with ray_session(config.address):
        device = find_workers(config.device).device
        require_visible(file for supply in answers.supplies.values() for file in supply.files.values())
        scorer, layout = Scorer.of(list(answers.models.values()), device, config), readers_alone(False)
        if device == "cpu":
            answers.collect(partial(stream, read=scorer.replies, layout=layout))
        else:
            layout = replace(layout, encoders=None, cpus=0.5, gpus=0.25, readers=1, reader_cpus=0.25)
            answers.collect(partial(stream, read=passed_on, layout=layout, make_actor=scorer.warmed))
