"""`pulmo readers serve`: schedule, cases and predictions -> a private case form for each reader -> reads.csv."""

import pandas as pd

from pulmo_ray.base.errors import pluralize
from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, say, summary
from pulmo_ray.base.tables import as_csv
from pulmo_ray.config.viewer import ServeConfig
from pulmo_ray.viewer.server import reach_notes, serving, wait_until_stopped
from pulmo_ray.viewer.slide_service import slide_service
from pulmo_ray.viewer.trial import ANSWERS, READS, SECRET, Trial
from pulmo_ray.viewer.trial_cases import read_schedule, read_trial_cases
from pulmo_ray.viewer.trial_site import trial_site

_LINKS = "links.csv"


def run(config: ServeConfig) -> Outcome:
    schedule = read_schedule(config.schedule)
    cases = read_trial_cases(config, schedule)
    with (
        output_folder(config.out, "readers serve", [READS, _LINKS], [SECRET, ANSWERS]) as output,
        slide_service(config.cache_gb) as slides,
    ):
        trial = Trial(config, schedule, cases, output)
        with serving(trial_site(trial, slides), config) as link_of:
            links = {reader: link_of(trial.token(reader)) for reader in trial.readers}
            output.write(_LINKS, as_csv(pd.DataFrame({"reader": list(links), "link": list(links.values())})), 0o600)
            lines = [f"Organiser: {link_of(trial.token(None))}", *(f"{name}: {link}" for name, link in links.items())]
            print("\n".join(lines), flush=True)
            say(f"Period {config.period}. Send each reader their own link alone. Ctrl-C stops.", *reach_notes(config))
            wait_until_stopped()
    reads = trial.reads()
    return Outcome(summary([f"{pluralize(len(reads), 'read')} of {len(schedule):,}."], reads=output.path(READS)), reads)
