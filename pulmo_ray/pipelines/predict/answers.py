"""What has been answered so far, kept in answers.json so that no bag is scored twice."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pydantic import FiniteFloat

from pulmo_ray.base.documents import Format, key_for, read_document, write_document
from pulmo_ray.base.errors import CRASHED
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.pace import Pace
from pulmo_ray.base.records import Probability, Record
from pulmo_ray.base.storage import File
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.pipelines.predict.models import Frozen
from pulmo_ray.pipelines.predict.supply import Supply
from pulmo_ray.pipelines.predict.workers import Question, Reply
from pulmo_ray.pipelines.runtime.progress import progress_bar

FORMAT = Format(2, checksum_since=2)
ANSWERS = "answers.json"
_SAVE_EVERY_S = 10


class Answer(Record):
    """One model's raw `outputs` for one bag, under a `key` of its weights and features, and the bag's pictures."""

    key: str
    drawn: bool
    outputs: FiniteFloat | list[Probability]
    pictures: list[str]


class _Stored(Record):
    found: dict[str, dict[str, Answer]] = {}  # noqa: RUF012
    seconds: dict[str, dict[str, float]] = {}  # noqa: RUF012


class Answers:
    """`found` is by model name and sample id, and `seconds` by slide."""

    def __init__(
        self, models: list[Frozen], supplies: dict[str, Supply], config: PredictConfig, output: Output
    ) -> None:
        self.models, self.supplies, self.config = {model.name: model for model in models}, supplies, config
        self.output, self._url = output, output.path(ANSWERS)
        try:
            earlier = _Stored(**read_document(self._url, FORMAT) or {})
        except ValueError:  # Answers are quick to work out again.
            earlier = _Stored()
        self.found: dict[str, dict[str, Answer]] = defaultdict(dict, earlier.found)
        self.seconds: dict[str, dict[str, float]] = defaultdict(dict, earlier.seconds)
        self.failures: dict[str, str] = {}
        self._asked: dict[Question, tuple[tuple[str, ...], dict[str, str]]] = {}

    def _key(self, model: str, files: tuple[File, ...]) -> str:
        return key_for(self.models[model].key, files)[:24]

    def ask(self, samples: dict[str, pd.DataFrame]) -> set[str]:
        """Note the bags that have no answer yet, and return their slides. Models of one bag ask together."""
        bags: dict[Any, dict[str, str]] = defaultdict(dict)
        for model, rows in samples.items():
            supply = self.supplies[model]
            for slide in supply.entries.keys() - supply.files.keys():  # It has since failed, or become empty.
                self.forget(model, slide)
            for sample, slides in zip(rows["sample_id"], rows["slides"], strict=True):
                files = tuple(supply.files[slide] for slide in slides)
                if not self._holds(model, sample, files):
                    self.forget(model, sample)
                    origins = tuple(supply.entries[s].attempt if s in supply.entries else Attempt() for s in slides)
                    bags[files, origins, slides][model] = sample
        self._asked = {
            Question(files, tuple(ids), origins): (slides, ids) for (files, origins, slides), ids in bags.items()
        }
        return {slide for slides, _ in self._asked.values() for slide in slides}

    def _holds(self, name: str, sample: str, files: tuple[File, ...]) -> bool:
        """Whether an earlier answer is of this model and these features, and has its pictures."""
        model, answer = self.models[name], self.found[name].get(sample)
        if answer is None or answer.key != self._key(name, files):
            return False
        if np.size(answer.outputs) != (len(model.card.classes) or 1):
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

    def collect(self, streamer: Callable[[Callable[[], Sequence[Question]]], Iterator[Reply]]) -> None:
        pace = Pace(_SAVE_EVERY_S)
        try:
            with progress_bar("predict", "bags", len(self._asked)) as bar:
                for reply in streamer(lambda: list(self._asked)):
                    if reply.question in self._asked:
                        self._take(reply, *self._asked.pop(reply.question))
                        bar.update()
                    pace.when_due(self.save)
            self.failures |= {slide: CRASHED for slides, _ in self._asked.values() for slide in slides}
        finally:
            self.save()

    def _take(self, reply: Reply, slides: tuple[str, ...], samples: dict[str, str]) -> None:
        for slide in slides:
            self.seconds[slide] |= {stage: seconds / len(slides) for stage, seconds in reply.seconds.items()}
            self.failures |= {slide: reply.failure} if reply.failure else {}
        for model, outputs in reply.outputs.items():
            for path, data in reply.pictures[model].items():
                self.output.write(self.models[model].path(path), data)
            self.found[model][samples[model]] = Answer(
                key=self._key(model, reply.question.files),
                drawn=not self.config.no_heatmaps,
                outputs=outputs,
                pictures=list(reply.pictures[model]),
            )

    def save(self) -> None:
        write_document(self._url, FORMAT, **_Stored(found=self.found, seconds=self.seconds).model_dump())
