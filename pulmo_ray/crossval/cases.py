"""Heatmaps of the surest right calls and the surest wrong ones, each by the model that did not train on it."""

from collections.abc import Iterator

import numpy as np

from pulmo_ray.base.log import log
from pulmo_ray.crossval.outputs import out_of_fold
from pulmo_ray.crossval.sweep_state import SweepState
from pulmo_ray.features.bags import bag_of
from pulmo_ray.features.ledger import read_ledger
from pulmo_ray.features.shard import read_shard
from pulmo_ray.features.store import Store
from pulmo_ray.inference.drawing import by_slide, canvas_of
from pulmo_ray.mil.model import ensemble, load_model
from pulmo_ray.report.heatmaps import jpeg
from pulmo_ray.report.page import ATTENTION, Picture, Section

_EACH, _SHOWN_PX = 3, 720


def case_sections(state: SweepState) -> Iterator[Section]:
    """Draw the cases of the best configuration that has attention, was never pruned, and still has its weights."""
    data, config, pruned = state.data, state.config, {name for name, _ in state.pruned}
    names = [n for n in state.complete if state.grid[n].aggregator != "mean" and n not in pruned]
    for name in names[:1]:
        found, pictures = out_of_fold(data, state.outputs([name] * data.folds)), []
        entries = read_ledger(Store(config.store), state.grid[name].encoder)[1]
        for row, caption in data.task.telling_cases(found, _EACH):
            job = state.trials[name][found.fold[row]].job
            sample = int(np.flatnonzero(data.truth.sample == found.sample[row])[0])
            shards = [read_shard(file.url) for file in job.bags.slides[sample]]
            fit = job.read()
            if not fit or not fit.is_finished or not all(s.info.tile_px and s.info.slide_id in entries for s in shards):
                continue
            attention = ensemble([load_model(job.setup.design, fit.model_file(), job.url)], bag_of(shards)).attention
            if attention is None or any(shard.corners is None for shard in shards):
                continue
            shard, scores = max(zip(shards, by_slide(attention, shards), strict=True), key=lambda pair: pair[1].max())
            canvas, _, problem = canvas_of(
                shard, entries[shard.info.slide_id].attempt, np.zeros(0, int), config.cache_gb
            )
            if problem:
                log.warning(problem)
            (image := canvas.overlay(scores)).thumbnail((_SHOWN_PX, _SHOWN_PX))
            pictures.append(Picture("case", f"{shard.info.slide_id}. {caption}", jpeg(image), "jpeg"))
        if pictures:
            text = f"The test slides of which {name} was surest. {ATTENTION}"
            yield Section("Where the model looked", text, pictures=pictures)
