"""What a study would do."""

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, SlideError, many
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.records import Transform
from pulmo_ray.config.slides import CheckConfig
from pulmo_ray.encoders.adapters import read_record
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.features.ledger import Ledger
from pulmo_ray.features.store import Store
from pulmo_ray.mil.registry import AGGREGATORS
from pulmo_ray.pipelines.extract.extraction import recipe_of
from pulmo_ray.pipelines.extract.plan import plan_jobs
from pulmo_ray.pipelines.pretrain.cutting import Cutter
from pulmo_ray.pipelines.run.stages import earlier_check, pretraining_of
from pulmo_ray.pipelines.run.study import Study
from pulmo_ray.pipelines.run.survey import Survey
from pulmo_ray.pipelines.stores import select_shards
from pulmo_ray.pipelines.sweep.grid import configurations, points_of
from pulmo_ray.pipelines.train.plan import plan_task
from pulmo_ray.slides.sources import Source

# Slides are opened, smallest to largest in even steps, up to this many and this many bytes.
_SAMPLED, _SAMPLED_BYTES = 200, 4e9


def _count(source: Source, config: CheckConfig) -> int:
    try:
        return Cutter(Transform(), config.field_of_view(), config.tissue, None).count(source, config.cache_gb)
    except SlideError:
        return 0


def _tiles(config: CheckConfig, sources: list[Source]) -> str:
    if (table := earlier_check(config, sources)) is not None:
        return f"{table['tiles'].sum():,} tiles"
    ordered, total = sorted(sources, key=lambda source: source.size), sum(source.size for source in sources)
    count = min(len(sources), _SAMPLED, max(int(len(sources) * _SAMPLED_BYTES / max(total, 1)), 3))
    sample = [ordered[int(at)] for at in (np.arange(count) + 0.5) * len(sources) / count]
    tiles = sum(_count(source, config) for source in sample)
    if count == len(sources):
        return f"{tiles:,} tiles"
    return (
        f"about {float(f'{tiles * total / max(sum(s.size for s in sample), 1):.2g}'):,.0f} tiles, from {count} of them"
    )


def _trials_left(study: Study, found: Survey, name: str, encoders: list[str]) -> int | None:
    from pulmo_ray.pipelines.sweep.standings import Standings

    config, left = study.tasks[name].sweep, list[object]()
    try:
        shards = select_shards(config.store, encoders, found.slide_ids(study.development))
        planned = plan_task(config, shards, found.pinned(name, study.tasks[name]))
    except InputError:
        return None
    Standings(configurations(planned, points_of(config), config), config).advance(left.extend)
    return len(left)


def dry_run(study: Study, found: Survey) -> Outcome:
    rows, home, encoders = [], study.cohorts[study.development].extract, list(found.encoders.values())
    for name, cohort in study.cohorts.items():
        sources = found.sources[name]
        state = "to run" if earlier_check(cohort.check, sources) is None else "done"
        rows.append((f"check {name}", f"{many(len(sources), 'slide')}, {_tiles(cohort.check, sources)}", state))
    adapted: list[str] = []
    if pretraining := pretraining_of(study, found):
        is_done = read_record(pretraining.out) is not None
        encoders += resolve_encoders([pretraining.out]) if is_done else []
        adapted = [encoders[-1].spec.name if is_done else "the adapted encoder"]
        work = (
            f"{pretraining.steps:,} steps of {pretraining.batch:,} tiles, from {many(len(found.pretraining), 'slide')}"
        )
        rows.append(("pretrain", work, "done" if is_done else "to run"))
    ledgers = {encoder.spec.name: Ledger(Store(home.out), recipe_of(encoder, home)) for encoder in encoders}
    left = len(plan_jobs(found.sources[study.development], ledgers, home.precision))
    left = left if ledgers.keys() >= set(adapted) else len(found.sources[study.development])
    names = ", ".join(dict.fromkeys([*ledgers, *adapted]))
    rows.append((f"extract {study.development}", names, f"{many(left, 'slide')} to run" if left else "done"))
    for name, task in study.tasks.items():
        own, planned = [*found.encoders_of(task), *adapted], found.cohorts[name]
        count = sum(AGGREGATORS[point.aggregator].takes(encoder) for point in points_of(task.sweep) for encoder in own)
        folds, trials = planned.splits["fold"].nunique(), None if left else _trials_left(study, found, name, own)
        patients = planned.samples["patient_id"].nunique()
        grid = f"{many(count, 'configuration')} × {many(folds, 'fold')}"
        work = f"{many(count * folds, 'trial')}: {grid}, on {patients:,} patients"
        rows.append((f"sweep {name}", work, "to run" if trials is None else f"{trials:,} to run" if trials else "done"))
        rows += [(f"predict {name}", f"{other}, by the sweep's leader", "after the sweep") for other in task.external]
    lines = [f"{stage:<{max(len(row[0]) for row in rows)}}  {work} ({state})" for stage, work, state in rows]
    table = pd.DataFrame(rows, columns=["stage", "work", "state"])
    return Outcome("\n".join([*lines, f"Nothing was written. The report would be {study.out}/report.html"]), table)
