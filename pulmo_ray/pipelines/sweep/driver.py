"""The stages of a sweep, in order."""

from typing import TYPE_CHECKING

from pulmo_ray.base import storage
from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.cohort.cohort import Cohort
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.pipelines.runtime.session import one_session
from pulmo_ray.pipelines.stores import select_shards
from pulmo_ray.pipelines.sweep.grid import configurations, points_of
from pulmo_ray.pipelines.train.plan import plan_task, require_same_task
from pulmo_ray.report.page import Section, write_page

if TYPE_CHECKING:
    from pulmo_ray.pipelines.sweep.results import Swept


def run(config: SweepConfig) -> Outcome:
    swept = sweep(config)
    names = ("leaderboard.csv", "predictions.csv", "model", "report.html")
    files = {name.partition(".")[0]: storage.join(config.out, name) for name in names}
    return Outcome(summary(swept.lead + swept.notes, **files), swept.leaderboard, swept.failures)


def sweep(config: SweepConfig, only: set[str] | None = None, split_as: Cohort | None = None) -> "Swept":
    """A study's store may still hold slides that it no longer has, so it names the `only` ones to use."""
    points = points_of(config)
    task = plan_task(config, select_shards(config.store, config.encoder, only), split_as)
    grid = configurations(task, points, config)
    for column in config.by:
        task.cohort.table.require(column)
    # Most bad input is refused before torch is imported.
    from pulmo_ray.pipelines.sweep.baselines import Baselines
    from pulmo_ray.pipelines.sweep.results import result_files, write_results
    from pulmo_ray.pipelines.sweep.standings import Standings

    baselines, standings = Baselines.of(task, config), Standings(grid, config)
    results = result_files(standings, config)
    with output_folder(config.out, "sweep", results, state=["model", "trials"]) as output, one_session():
        if only is None:  # A study's task keeps its folder, whatever its settings become.
            require_same_task(task, config)
        standings.run(output)
        swept = write_results(standings, baselines, config, output)
        title = f"Sweep: {config.target or config.time}"
        write_page(output, title, swept.lead, swept.notes, [*swept.sections, Section("Methods", swept.methods)])
    return swept
