"""`pulmo sweep`: store and labels -> a grid -> trials -> selection, baselines and a report."""

from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.crossval.baselines import Baselines
from pulmo_ray.crossval.grid import configurations, points_of
from pulmo_ray.crossval.plan import plan_data, require_same_task
from pulmo_ray.crossval.reporting import NOT_EXTERNAL
from pulmo_ray.inference.stores import select_shards
from pulmo_ray.pipelines.panel import run_panel
from pulmo_ray.pipelines.runtime.executors import open_executor
from pulmo_ray.pipelines.runtime.session import one_session
from pulmo_ray.pipelines.runtime.tasks import open_mapper
from pulmo_ray.report.page import Section, write_page

if TYPE_CHECKING:
    from pulmo_ray.crossval.sweep_results import SweepResult


def run(config: SweepConfig) -> Outcome:
    if config.panel:
        points_of(config)
        return run_panel(config, config.encoder, _sweep_of_panel)
    result = sweep(config)
    names = ("leaderboard.csv", "predictions.csv", "model", "report.html")
    files = {name.partition(".")[0]: storage.join(config.out, name) for name in names}
    return Outcome(summary(result.lead + result.notes, **files), result.leaderboard, result.failures)


def _sweep_of_panel(config: SweepConfig, roles: pd.DataFrame | None) -> Outcome:
    result = sweep(config, roles=roles)
    return Outcome("\n".join(result.lead + result.notes), result.metrics, result.failures)


def sweep(config: SweepConfig, only: set[str] | None = None, roles: pd.DataFrame | None = None) -> "SweepResult":
    """Run a sweep. A study's store may hold slides that the study no longer has, so it names the `only` ones to use."""
    points = points_of(config)
    data = plan_data(config, select_shards(config.store, config.encoder, only), roles)
    grid = configurations(data, points, config)
    for column in config.by:
        data.cohort.table.require(column)
    # Most bad input is refused before torch is imported.
    from pulmo_ray.crossval.model_folder import model_folders
    from pulmo_ray.crossval.scheduler import Scheduler
    from pulmo_ray.crossval.sweep_results import sweep_files, write_sweep_results
    from pulmo_ray.crossval.sweep_state import SweepState

    baselines = Baselines.of(data, config)
    state = SweepState(Scheduler(grid, partial(open_executor, config, trackers=config.track)), config)
    kept = [*model_folders(config), "trials"]
    with output_folder(config.out, "sweep", sweep_files(state, config), kept) as output, one_session():
        if only is None:  # A study's task keeps its folder, whatever its settings become.
            require_same_task(data, config)
        state.run(output)
        linear = state.linear_baseline(partial(open_executor, config))
        result = write_sweep_results(state, baselines, linear, output, partial(open_mapper, address=config.address))
        sections = [*result.sections, Section("Methods", result.methods), result.tripod]
        notes = [*result.cautions, NOT_EXTERNAL, *result.notes]
        write_page(output, f"Sweep: {config.outcome}", result.lead, notes, sections)
    return result
