"""What a study would do."""

from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, SlideError, pluralize
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.records import Transform
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.config.slides import CheckConfig
from pulmo_ray.crossval.grid import configurations, points_of
from pulmo_ray.crossval.plan import plan_data
from pulmo_ray.encoders.adapters import read_record
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.features.ledger import Ledger, read_ledger
from pulmo_ray.features.store import Store
from pulmo_ray.inference.cache import PredictionCache
from pulmo_ray.inference.feature_index import from_store
from pulmo_ray.inference.models import read_models
from pulmo_ray.inference.samples import labelled
from pulmo_ray.inference.stores import select_shards
from pulmo_ray.mil.registry import aggregator_spec
from pulmo_ray.pipelines.extract.driver import recipe_in
from pulmo_ray.pipelines.extract.plan import plan_jobs
from pulmo_ray.pipelines.pretrain.cutting import Cutter
from pulmo_ray.pipelines.run.stages import EXTERNAL, earlier_check, pretraining_of
from pulmo_ray.pipelines.runtime.executors import open_executor
from pulmo_ray.slides.sources import Source
from pulmo_ray.study.plan import StudyPlan
from pulmo_ray.study.study import Study

# Slides are opened, smallest to largest in even steps, up to this many and this many bytes.
_SAMPLED, _SAMPLED_BYTES = 200, 4e9


def _count(source: Source, config: CheckConfig) -> int:
    try:
        return Cutter(Transform(), config.field_of_view(), config.tissue, None).count(source, config.cache_gb)
    except SlideError:
        return 0


def _tiles(config: CheckConfig, sources: list[Source]) -> tuple[float, str]:
    """Count a cohort's tiles, or estimate them from some of its slides. Also say so in words."""
    if (table := earlier_check(config, sources)) is not None:
        return table["tiles"].sum(), f"{table['tiles'].sum():,} tiles"
    ordered, total = sorted(sources, key=lambda source: source.size), sum(source.size for source in sources)
    count = min(len(sources), _SAMPLED, max(int(len(sources) * _SAMPLED_BYTES / max(total, 1)), 3))
    sample = [ordered[int(at)] for at in (np.arange(count) + 0.5) * len(sources) / count]
    tiles = sum(_count(source, config) for source in sample)
    if count == len(sources):
        return tiles, f"{tiles:,} tiles"
    guess = float(f"{tiles * total / max(sum(source.size for source in sample), 1):.2g}")
    return guess, f"about {guess:,.0f} tiles, from {count} of them"


def _estimate(study: Study, found: StudyPlan, tiles: dict[str, float]) -> list[str]:
    """Estimate a study's storage and time.

    `tiles` are by cohort. An external one is encoded only by a task's leader, which may be any encoder.
    """
    from pulmo_ray.study.estimate import estimate

    encoders, encodings = [*found.encoders.values(), *filter(None, [found.base])], []
    for name, count in tiles.items():
        for encoder in encoders if name == study.development else encoders[: len(study.tasks)]:
            side = study.with_slides[name].check.field_of_view
            encodings.append((encoder, count * ((side() or 1) / (side(encoder.spec.tile_um) or 1)) ** 2))
    if (trained := tiles.get(study.development)) is None:
        store = Store(study.cohorts[study.development].store)
        entries = read_ledger(store, next(iter(store.shards())))[1].values()
        trained = sum(entry.shard.tiles for entry in entries if entry.shard)
    fits = []
    for name, task in study.tasks.items():
        repeats = found.cohorts[name].splits["fold"].nunique() * (len(found.stored[name]) + bool(found.base))
        fits += [(point.aggregator, point.options.epochs, trained) for point in points_of(task.sweep)] * repeats
    steps = [(found.base, study.pretrain.steps * study.pretrain.batch)] if found.base and study.pretrain else []
    return estimate(encodings, steps, fits)


def _trials_left(study: Study, found: StudyPlan, name: str, encoders: list[str]) -> int | None:
    from pulmo_ray.crossval.scheduler import Scheduler
    from pulmo_ray.crossval.sweep_state import SweepState

    config, left = study.tasks[name].sweep, list[object]()
    try:
        shards = select_shards(config.store, encoders, found.ids[study.development])
        planned = plan_data(config, shards, found.pinned(name, study.tasks[name]))
    except InputError:
        return None
    scheduler = Scheduler(configurations(planned, points_of(config), config), partial(open_executor, config))
    SweepState(scheduler, config).advance(left.extend)
    return len(left)


def _is_predicted(options: PredictConfig, found: StudyPlan, cohort: str) -> bool:
    """Whether every labelled slide of an external cohort has been extracted as it is now, and scored by this model."""
    try:
        [model] = models = read_models(options)
        indexes = from_store(models, options, found.ids[cohort])
        ledger = Ledger(Store(options.slides), model.card.recipe)
        if plan_jobs(found.sources.get(cohort, []), {ledger.encoder: ledger}, "auto"):
            return False
        cache = PredictionCache(models, indexes, options, Output(options.out, EXTERNAL))
        return not cache.missing(model.name, labelled(model, options, indexes[model.name])[0])
    except InputError:
        return False


def dry_run(study: Study, found: StudyPlan) -> Outcome:
    rows, home, encoders = [], study.with_slides.get(study.development), list(found.encoders.values())
    checked, tiles = {}, {}
    for name, cohort in study.with_slides.items():
        sources = found.sources[name]
        if (table := earlier_check(cohort.check, sources)) is not None:
            checked[name] = table
        state = "done" if name in checked else "to run"
        tiles[name], counted = _tiles(cohort.check, sources)
        rows.append((f"check {name}", f"{pluralize(len(sources), 'slide')}, {counted}", state))
    adapted: list[str] = []
    if pretraining := pretraining_of(study, found, checked, may_cut=False):
        is_done = read_record(pretraining.out) is not None
        encoders += resolve_encoders([pretraining.out]) if is_done else []
        adapted = [encoders[-1].spec.name if is_done else "the adapted encoder"]
        work = (
            f"{pretraining.steps:,} steps of {pretraining.batch:,} tiles, from "
            f"{pluralize(len(found.pretraining), 'slide')}"
        )
        rows.append(("pretrain", work, "done" if is_done else "to run"))
    left = 0
    if home:
        store, sources = Store(home.extract.out), found.sources[study.development]
        ledgers = {encoder.spec.name: Ledger(store, recipe_in(store, encoder, home.extract)) for encoder in encoders}
        left = len(plan_jobs(sources, ledgers, home.extract.precision) if ledgers.keys() >= set(adapted) else sources)
        names = ", ".join(dict.fromkeys([*ledgers, *adapted]))
        rows.append((f"extract {study.development}", names, f"{pluralize(left, 'slide')} to run" if left else "done"))
    for name, task in study.tasks.items():
        own, planned = [*found.stored[name], *adapted], found.cohorts[name]
        count = sum(
            aggregator_spec(point.aggregator).takes(encoder) for point in points_of(task.sweep) for encoder in own
        )
        folds, trials = planned.splits["fold"].nunique(), None if left else _trials_left(study, found, name, own)
        patients = planned.samples["patient_id"].nunique()
        grid = f"{pluralize(count, 'configuration')} × {pluralize(folds, 'fold')}"
        work = f"{pluralize(count * folds, 'trial')}: {grid}, on {patients:,} patients"
        rows.append((f"sweep {name}", work, "to run" if trials is None else f"{trials:,} to run" if trials else "done"))
        for other, (options, _) in task.external.items():
            state = "after the sweep" if trials != 0 else "done" if _is_predicted(options, found, other) else "to run"
            rows.append((f"predict {name}", f"{other}, by the sweep's leader", state))
    lines = [f"{stage:<{max(len(row[0]) for row in rows)}}  {work} ({state})" for stage, work, state in rows]
    lines += _estimate(study, found, tiles)
    table = pd.DataFrame(rows, columns=["stage", "work", "state"])
    return Outcome("\n".join([*lines, f"Nothing was written. The report would be {study.out}/report.html"]), table)
