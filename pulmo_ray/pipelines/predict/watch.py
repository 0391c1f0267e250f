"""Answer each slide as it arrives.

Work starts as soon as a file pauses, but its answer is given only if the file then stays as it is for `--settle`
seconds. So the wait costs nothing on a slide that takes longer than that to encode.
"""

import time
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, OutageError
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.inference.cache import PredictionCache
from pulmo_ray.inference.models import TrainedModel
from pulmo_ray.inference.results import describe_row, prediction_table, write_predictions
from pulmo_ray.inference.samples import single_slides
from pulmo_ray.inference.scoring import Scorer, passed_on
from pulmo_ray.pipelines.predict.from_slides import FromSlides
from pulmo_ray.pipelines.runtime.nodes import find_workers
from pulmo_ray.pipelines.runtime.paths import require_shared
from pulmo_ray.pipelines.runtime.resources import Layout
from pulmo_ray.pipelines.runtime.session import put_shared, ray_session
from pulmo_ray.pipelines.runtime.warm import InProcessPool, WarmPool, warm_pool
from pulmo_ray.slides.sources import NoSlides, Source, list_slides, require_usable_id

_POLL_S, _REMOTE_POLL_S, _OUTAGE_S = 0.2, 2.0, 10.0


@dataclass
class _Sighting:
    source: Source
    since: float
    is_new: bool = True
    is_extracted: bool = False
    is_handled: bool = False


class _Watcher:
    def __init__(self, slides: FromSlides, cache: PredictionCache, scorers: WarmPool | InProcessPool) -> None:
        self.slides, self.cache, self.scorers, self.config = slides, cache, scorers, cache.config
        self.sightings: dict[str, _Sighting] = {}
        self._refused: dict[str, _Sighting] = {}
        # Earlier slides keep their rows, also once their files are gone. If the models have changed, they are
        # answered anew from their features.
        slides.add_to_indexes(list({name for found in cache.found.values() for name in found}))
        if cache.ask(self._samples()):
            cache.collect(scorers.stream)

    def _samples(self) -> dict[str, pd.DataFrame]:
        return {model: single_slides(index.files) for model, index in self.cache.indexes.items()}

    def look(self) -> None:
        try:
            sources = list_slides(self.config)[0]
        except NoSlides:
            sources = []
        before, self.sightings = self.sightings, {}
        for source in sources:
            if source.url.startswith(f"{self.config.out}/"):
                continue
            if (known := before.get(source.url)) and known.source == source:
                known.is_new = False
            else:
                known = _Sighting(source, time.monotonic())
            self.sightings[source.url] = known
        for url in [url for url, sighting in self._refused.items() if self.sightings.get(url) is not sighting]:
            del self._refused[url], self.cache.failures[url]

    def step(self) -> bool:
        """Do one piece of work, if there is any. An answer goes before another extraction."""
        waiting = [sighting for sighting in self.sightings.values() if not sighting.is_new and not sighting.is_handled]
        if ripe := [s for s in waiting if s.is_extracted and time.monotonic() - s.since >= self.config.settle]:
            self._answer(ripe)
            return True
        return any(self._extract(sighting) for sighting in waiting if not sighting.is_extracted)

    def _extract(self, sighting: _Sighting) -> bool:
        """Whether there was anything to encode."""
        source = sighting.source
        try:
            require_usable_id(source)
            encoded = self.slides.extraction.run([source])
        except InputError as error:
            sighting.is_handled, self.cache.failures[source.url] = True, str(error)
            self._refused[source.url] = sighting
            say(f"failed: {error}")
            self.publish()
            return False
        sighting.is_extracted = True
        return bool(encoded)

    def _answer(self, sightings: list[_Sighting]) -> None:
        cache, names = self.cache, [sighting.source.slide_id for sighting in sightings]
        self.slides.add_to_indexes(names)
        for name in names:
            cache.failures.pop(name, None)
            cache.seconds[name] |= self.slides.extraction.seconds.pop(name, {})
        samples = {model: single_slides(s.files.keys() & names) for model, s in cache.indexes.items()}
        if fresh := cache.ask(samples):
            try:
                cache.collect(self.scorers.stream)
            except InputError as error:
                cache.failures |= dict.fromkeys(fresh, str(error))
        self.publish()
        for sighting in sightings:
            sighting.is_handled = True
        for name, model in cache.models.items():
            rows = prediction_table(model, samples[name][samples[name]["sample_id"].isin(fresh)], cache)
            for row in rows.to_dict("records"):
                print(": ".join(filter(None, [row["sample_id"], name, describe_row(model, row)])), flush=True)
        for name in names:
            reasons = {s.entries[name].reason for s in cache.indexes.values() if name not in s.files}
            for reason in filter(None, [*reasons, cache.failures.get(name)]):
                print(f"{name}: no prediction: {reason}", flush=True)

    def publish(self) -> Outcome:
        return write_predictions(self.cache, self._samples(), [])

    @property
    def is_idle(self) -> bool:
        return all(sighting.is_handled for sighting in self.sightings.values())


def watch(models: list[TrainedModel], config: PredictConfig, output: Output) -> Outcome:
    with suppress(NoSlides):
        list_slides(config)
    slides, pause = FromSlides(models, config), _REMOTE_POLL_S if storage.is_remote(config.slides) else _POLL_S
    with ray_session(config.address):
        workers = find_workers(config.device)
        require_shared(config.out)
        # The encoders hold the GPUs whole, so the one bag at a time is scored on a CPU.
        scorer, layout = Scorer.of(models, "cpu", config, put_shared), Layout("cpu", 1, 1, 0, 0, 1, 0)
        with warm_pool(lambda: passed_on, layout, scorer.warmed) as scorers, slides.extraction.kept_warm(workers):
            watcher = _Watcher(slides, PredictionCache(models, slides.indexes, config, output), scorers)
            watcher.publish()
            say(f"Watching {config.slides}. Press Ctrl-C to stop.")
            busy = time.monotonic()
            while True:
                started = time.monotonic()
                try:
                    watcher.look()
                    listing = time.monotonic() - started
                    if not watcher.step():
                        time.sleep(max(pause, 4 * listing))
                except (OutageError, InputError) as error:  # A share that is away, or a manifest half written.
                    say(f"Waiting: {error}")
                    time.sleep(_OUTAGE_S)
                if not watcher.is_idle:
                    busy = time.monotonic()
                elif config.until_idle is not None and time.monotonic() - busy >= config.until_idle:
                    return watcher.publish()
