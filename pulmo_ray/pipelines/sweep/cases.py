"""Heatmaps of the surest right calls and the surest wrong ones, each by the model that did not train on it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pulmo_ray.base.predictions import Classified, Predictions, Survival
from pulmo_ray.features.bags import bag_of
from pulmo_ray.features.ledger import read_ledger
from pulmo_ray.features.shard import read_shard
from pulmo_ray.features.store import Store
from pulmo_ray.mil.model import ensemble, load_model
from pulmo_ray.pipelines.predict.drawing import by_slide, canvas_of
from pulmo_ray.pipelines.sweep.standings import Standings
from pulmo_ray.pipelines.train.results import out_of_fold
from pulmo_ray.report.heatmaps import jpeg
from pulmo_ray.report.page import ATTENTION, Picture, Section

_EACH, _SHOWN_PX = 3, 720


def _picked(found: Predictions) -> Iterator[tuple[int, str]]:
    if isinstance(found, Survival):
        order = np.argsort(-pd.Series(found.risk).groupby(found.fold).rank(pct=True).to_numpy(), kind="stable")
        for rank, rows in [("High", order[:_EACH]), ("Low", order[: -_EACH - 1 : -1])]:
            for row in rows:
                yield row, f"{rank} risk; {'event' if found.event[row] else 'censored'} at {found.time[row]:g}"
        return
    assert isinstance(found, Classified)
    call = found.called
    sure = found.probability[np.arange(len(found)), call]
    order = np.argsort(-sure, kind="stable")
    right, wrong = order[(call == found.label)[order]], order[(call != found.label)[order]]
    for row in right[np.unique(call[right], return_index=True)[1]][: _EACH + 1]:
        yield row, f"Correct: {found.classes[call[row]]} ({sure[row]:.3f})"
    for row in wrong[:_EACH]:
        yield row, f"Mistaken: {found.classes[found.label[row]]}, called {found.classes[call[row]]} ({sure[row]:.3f})"


def case_sections(standings: Standings) -> Iterator[Section]:
    """Of the best configuration that has attention, was never pruned, and still has its weights."""
    task, config, pruned = standings.task, standings.config, {name for name, _ in standings.pruned}
    names = [n for n in standings.complete if standings.grid[n].plan.aggregator != "mean" and n not in pruned]
    for name in names[:1]:
        found, pictures = out_of_fold(task, standings.outputs([name] * task.folds)), []
        entries = read_ledger(Store(config.store), standings.grid[name].encoder)[1]
        for row, caption in _picked(found):
            job = standings.trials[name][found.fold[row]].job
            sample = int(np.flatnonzero(task.truth.sample == found.sample[row])[0])
            shards = [read_shard(file.url) for file in job.bags.slides[sample]]
            fit = job.read()
            if not fit or not fit.is_finished or not all(s.info.tile_px and s.info.slide_id in entries for s in shards):
                continue
            attention = ensemble([load_model(job.task.design, fit.model_file(), job.url)], bag_of(shards))[1]
            if attention is None or any(shard.corners is None for shard in shards):
                continue
            shard, scores = max(zip(shards, by_slide(attention, shards), strict=True), key=lambda pair: pair[1].max())
            canvas, _ = canvas_of(shard, entries[shard.info.slide_id].attempt, np.zeros(0, int), config.cache_gb)
            (image := canvas.overlay(scores)).thumbnail((_SHOWN_PX, _SHOWN_PX))
            pictures.append(Picture("case", f"{shard.info.slide_id}. {caption}", jpeg(image), "jpeg"))
        if pictures:
            text = f"The test slides of which {name} was surest. {ATTENTION}"
            yield Section("Where the model looked", text, pictures=pictures)
