"""What has been answered so far, kept in answers.json so that no bag is scored twice."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import key_for, read_document, write_document
from pulmo_ray.base.pace import Pace
from pulmo_ray.base.storage import File
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.features.ledger import Attempt
from pulmo_ray.pipelines.predict.models import Frozen
from pulmo_ray.pipelines.predict.supply import Supply
from pulmo_ray.pipelines.predict.workers import Question, Reply
from pulmo_ray.pipelines.runtime.failures import CRASHED
from pulmo_ray.pipelines.runtime.progress import progress_bar

FORMAT = 1
_SAVE_EVERY_S = 10


class Answers:
    """`found` is by model name and sample id: its `key`, `outputs` and `pictures`. `seconds` is by slide."""

    def __init__(self, models: list[Frozen], supplies: dict[str, Supply], config: PredictConfig) -> None:
        self.models, self.supplies, self.config = {model.name: model for model in models}, supplies, config
        self._url = storage.join(config.out, "answers.json")
        earlier = read_document(self._url, FORMAT) or {"found": {}, "seconds": {}}
        self.found: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict, earlier["found"])
        self.seconds: dict[str, dict[str, float]] = defaultdict(dict, earlier["seconds"])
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
                known = self.found[model].get(sample, {})
                if known.get("key") != self._key(model, files) or not (known["drawn"] or self.config.no_heatmaps):
                    self.forget(model, sample)
                    origins = tuple(supply.entries[s].attempt if s in supply.entries else Attempt() for s in slides)
                    bags[files, origins, slides][model] = sample
        self._asked = {
            Question(files, tuple(ids), origins): (slides, ids) for (files, origins, slides), ids in bags.items()
        }
        return {slide for slides, _ in self._asked.values() for slide in slides}

    def forget(self, model: str, sample: str) -> None:
        """An answer that no longer holds takes its pictures with it."""
        for path in self.found[model].pop(sample, {}).get("pictures", ()):
            storage.delete(storage.join(self.config.out, self.models[model].path(path)))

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
                storage.write(storage.join(self.config.out, self.models[model].path(path)), data)
            facts = {"key": self._key(model, reply.question.files), "drawn": not self.config.no_heatmaps}
            self.found[model][samples[model]] = facts | {"outputs": outputs, "pictures": [*reply.pictures[model]]}

    def save(self) -> None:
        write_document(self._url, FORMAT, found=self.found, seconds=self.seconds)
