"""The predictions so far, kept in answers.json so that no bag is scored twice."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pydantic import FiniteFloat

from pulmo_ray.base.documents import Format, key_for, read_document, write_document
from pulmo_ray.base.errors import CRASHED
from pulmo_ray.base.log import log
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.progress import progress_bar
from pulmo_ray.base.records import Probability, Record
from pulmo_ray.base.storage import File
from pulmo_ray.base.throttle import SaveThrottle
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.inference.feature_index import FeatureIndex
from pulmo_ray.inference.models import TrainedModel
from pulmo_ray.inference.scoring import BagRequest, BagResult

FORMAT = Format(2, checksum_since=2)
ANSWERS = "answers.json"
_SAVE_EVERY_S = 10


class CachedPrediction(Record):
    """One model's raw `outputs` for one bag, under a `key` of its weights and features, and the bag's pictures."""

    key: str
    drawn: bool
    outputs: FiniteFloat | list[Probability]
    pictures: list[str]
    focus_mm: FiniteFloat | None = None
    distance: FiniteFloat | None = None


class _Stored(Record):
    found: dict[str, dict[str, CachedPrediction]] = {}  # noqa: RUF012
    seconds: dict[str, dict[str, float]] = {}  # noqa: RUF012


class PredictionCache:
    """What has been predicted. `found` is by model name and sample id, and `seconds` by slide."""

    def __init__(
        self, models: list[TrainedModel], indexes: dict[str, FeatureIndex], config: PredictConfig, output: Output
    ) -> None:
        self.models, self.indexes, self.config = {model.name: model for model in models}, indexes, config
        self.output, self._url = output, output.path(ANSWERS)
        try:
            earlier = _Stored(**read_document(self._url, FORMAT) or {})
        except ValueError:  # Predictions are quick to work out again.
            earlier = _Stored()
        self.found: dict[str, dict[str, CachedPrediction]] = defaultdict(dict, earlier.found)
        self.seconds: dict[str, dict[str, float]] = defaultdict(dict, earlier.seconds)
        self.failures: dict[str, str] = {}
        self._asked: dict[BagRequest, tuple[tuple[str, ...], dict[str, str]]] = {}

    def _key(self, model: str, files: tuple[File, ...]) -> str:
        return key_for(model=self.models[model].key, files=files)[:24]

    def ask(self, samples: dict[str, pd.DataFrame]) -> set[str]:
        """Note the bags that have no answer yet, and return their slides. Models of one bag ask together."""
        bags: dict[Any, dict[str, str]] = defaultdict(dict)
        for model, rows in samples.items():
            index = self.indexes[model]
            for slide in index.entries.keys() - index.files.keys():  # It has since failed, or become empty.
                self.forget(model, slide)
            for sample, slides in zip(rows["sample_id"], rows["slides"], strict=True):
                files = tuple(index.files[slide] for slide in slides)
                if not self._holds(model, sample, files):
                    self.forget(model, sample)
                    origins = tuple(index.entries[s].attempt if s in index.entries else Attempt() for s in slides)
                    bags[files, origins, slides][model] = sample
        self._asked = {
            BagRequest(files, tuple(ids), origins): (slides, ids) for (files, origins, slides), ids in bags.items()
        }
        return {slide for slides, _ in self._asked.values() for slide in slides}

    def missing(self, model: str, samples: pd.DataFrame) -> list[str]:
        """List the samples that a model has yet to score, and change nothing."""
        files, bags = self.indexes[model].files, zip(samples["sample_id"], samples["slides"], strict=True)
        return [
            sample for sample, slides in bags if not self._holds(model, sample, tuple(map(files.__getitem__, slides)))
        ]

    def _holds(self, name: str, sample: str, files: tuple[File, ...]) -> bool:
        """Whether an earlier answer is of this model and these features, and has its pictures."""
        model, answer = self.models[name], self.found[name].get(sample)
        if answer is None or answer.key != self._key(name, files):
            return False
        if not model.task.is_read_out(np.array([answer.outputs])):
            return False
        return (answer.drawn or self.config.no_heatmaps) and all(
            self.output.has(model.path(p)) for p in answer.pictures
        )

    def forget(self, model: str, sample: str) -> None:
        """An answer that no longer holds takes its pictures with it."""
        if answer := self.found[model].pop(sample, None):
            self.output.delete(map(self.models[model].path, answer.pictures))

    def keep_only(self, samples: dict[str, pd.DataFrame]) -> None:
        """Drop the answers for other models and samples. Only the pictures of the rest are part of the result."""
        kept = {
            name: {sample: self.found[name][sample] for sample in rows["sample_id"] if sample in self.found[name]}
            for name, rows in samples.items()
        }
        if kept != self.found:
            self.found = defaultdict(dict, kept)
            self.save()
        for name, answers in kept.items():
            self.output.keep(self.models[name].path(path) for answer in answers.values() for path in answer.pictures)

    def collect(self, streamer: Callable[[Callable[[], Sequence[BagRequest]]], Iterator[BagResult]]) -> None:
        pace = SaveThrottle(_SAVE_EVERY_S)
        try:
            with progress_bar("predict", "bags", len(self._asked)) as bar:
                for result in streamer(lambda: list(self._asked)):
                    if result.request in self._asked:
                        self._take(result, *self._asked.pop(result.request))
                        bar.update()
                    pace.when_due(self.save)
            self.failures |= {slide: CRASHED for slides, _ in self._asked.values() for slide in slides}
        finally:
            self.save()

    def _take(self, result: BagResult, slides: tuple[str, ...], samples: dict[str, str]) -> None:
        for warning in result.warnings:
            log.warning(warning)
        for slide in slides:
            self.seconds[slide] |= {stage: seconds / len(slides) for stage, seconds in result.seconds.items()}
            self.failures |= {slide: result.failure} if result.failure else {}
        for model, outputs in result.outputs.items():
            for path, data in result.pictures[model].items():
                self.output.write(self.models[model].path(path), data)
            self.found[model][samples[model]] = CachedPrediction(
                key=self._key(model, result.request.files),
                drawn=not self.config.no_heatmaps,
                outputs=outputs,
                pictures=list(result.pictures[model]),
                focus_mm=result.focus_mm[model],
                distance=result.distances.get(model),
            )

    def save(self) -> None:
        write_document(self._url, FORMAT, **_Stored(found=self.found, seconds=self.seconds).model_dump())
