"""`train` or `sweep` with several targets: shared folds -> a run for each -> one summary."""

from collections.abc import Callable

import pandas as pd

from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, say, summary
from pulmo_ray.cohort.cohort import build_cohort
from pulmo_ray.cohort.covariates import read_covariates
from pulmo_ray.cohort.panel import Config, shared_roles, split_panel
from pulmo_ray.cohort.splits import split_table
from pulmo_ray.evaluation.panel import panel_lead, panel_section, panel_table
from pulmo_ray.inference.models import PANEL, panel_file
from pulmo_ray.inference.stores import select_shards
from pulmo_ray.pipelines.runtime.session import one_session
from pulmo_ray.report.page import Section, page_files, write_page


def run_panel(config: Config, encoders: list[str], run: Callable[[Config, pd.DataFrame | None], Outcome]) -> Outcome:
    """Fit several targets on the same folds.

    `run` does one target with the patients' roles, and returns its metrics.
    """
    configs = split_panel(config)
    ids = {name: [name] for files in select_shards(config.store, encoders).values() for name in files}
    roles = shared_roles(list(configs.values()), ids)
    # A fault in the last target is found before the first is trained.
    cohorts = [build_cohort(own, ids, roles) for own in configs.values()]
    for cohort, own in zip(cohorts, configs.values(), strict=True):
        read_covariates(cohort, own.covariates, own)

    results = ["panel.csv", "splits.csv", PANEL, *page_files(["panel"])]
    with output_folder(config.out, "panel", results) as output, one_session():
        outcomes: dict[str, Outcome] = {}
        for target, own in zip(config.panel, configs.values(), strict=True):
            say(f"Target {len(outcomes) + 1} of {len(configs)}: {target}")
            outcomes[target] = run(own, roles)
        kind = type(cohorts[0].task)
        table = panel_table({target: outcome.table for target, outcome in outcomes.items()}, kind)
        listing = output.write_csv("panel.csv", table.assign(folder=list(configs)))
        splits = pd.concat(split_table(cohort.samples, cohort.splits) for cohort in cohorts)
        output.write_csv("splits.csv", splits.drop_duplicates(["fold", "sample_id"]).sort_values(["fold", "sample_id"]))
        output.write(PANEL, panel_file(list(configs)))
        sections = [
            panel_section(table, kind),
            *(Section(name, own.summary.replace(f"{config.out}/", ""), level=3) for name, own in outcomes.items()),
        ]
        page = write_page(output, "Panel", panel_lead(table), [], sections)
    failures = [f"{target}: {failure}" for target, outcome in outcomes.items() for failure in outcome.failures]
    lines = [*(line for outcome in outcomes.values() for line in outcome.summary.splitlines()[:1]), *panel_lead(table)]
    return Outcome(summary(lines, panel=listing, report=page, model=config.out), table, failures)
