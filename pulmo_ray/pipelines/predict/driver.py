"""The stages of a prediction, in order."""

from dataclasses import replace
from functools import partial

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, many, some
from pulmo_ray.base.outcome import Outcome, none_usable
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.pipelines.outputs import require_own_folder
from pulmo_ray.pipelines.predict.answers import Answers
from pulmo_ray.pipelines.predict.models import Frozen, read_models
from pulmo_ray.pipelines.predict.results import slide_table, write_results
from pulmo_ray.pipelines.predict.samples import labelled, single_slides
from pulmo_ray.pipelines.predict.supply import FromSlides, Supply, from_store, is_store
from pulmo_ray.pipelines.predict.watch import watch
from pulmo_ray.pipelines.predict.workers import Scorer, passed_on
from pulmo_ray.pipelines.runtime.nodes import find_workers
from pulmo_ray.pipelines.runtime.paths import require_shared, require_visible
from pulmo_ray.pipelines.runtime.resources import readers_alone
from pulmo_ray.pipelines.runtime.session import is_cluster, one_session, ray_session
from pulmo_ray.pipelines.runtime.stream import stream
from pulmo_ray.slides.sources import find_slides, require_distinct


def run(config: PredictConfig) -> Outcome:
    return predict(config)[0]


def predict(config: PredictConfig, only: set[str] | None = None) -> tuple[Outcome, list[str]]:
    """The outcome, and the notes that are in its summary. Of a store, `only` some slides may be meant."""
    models, in_store = read_models(config), is_store(config.slides)
    require_own_folder(config.out)
    if storage.identity(config.out) == storage.identity(config.slides):
        raise InputError(f"{config.out} holds the slides. Use another --out.")
    if config.watch and in_store:
        raise InputError(f"--watch looks for new slides, and {config.slides} is a feature store.")
    with one_session():
        if config.watch:
            return watch(models, config), []
        answers, notes = (
            (Answers(models, from_store(models, config, only), config), []) if in_store else _extract(models, config)
        )
        samples = {model.name: _samples(model, answers.supplies[model.name], config, notes) for model in models}
        storage.require_writable(config.out)
        if answers.ask(samples):
            _score(answers, config)
    outcome = write_results(answers, samples, notes)
    if outcome.failures and not (slide_table(answers)["status"] == "done").any():
        raise none_usable(outcome.failures, storage.join(config.out, "slides.csv"))
    return outcome, notes


def _extract(models: list[Frozen], config: PredictConfig) -> tuple[Answers, list[str]]:
    sources, notes = find_slides(config)
    require_distinct(sources, config.slides)
    slides = FromSlides(models, config)
    if config.labels:  # Refuses at once what it can, and spares the slides that have no label.
        listed = Supply(None, fingerprints={source.slide_id: source.slide_id for source in sources})
        wanted = {s for model in models for bag in labelled(model, config, listed)[0]["slides"] for s in bag}
        if spare := [source.slide_id for source in sources if source.slide_id not in wanted]:
            notes.append(f"{many(len(spare), 'slide has', 'slides have')} no row to use: {some(spare, 3)}.")
        sources = [source for source in sources if source.slide_id in wanted]
    if is_cluster(config.address):
        with ray_session(config.address):
            find_workers(config.device)
            require_shared(config.out)
    slides.extraction.run(sources)
    slides.supply([source.slide_id for source in sources])
    answers = Answers(models, slides.supplies, config)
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
