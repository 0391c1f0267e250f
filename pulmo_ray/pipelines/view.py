"""`pulmo view`: a folder -> its lists of cases -> a private page."""

import pandas as pd

from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.viewer import ViewConfig
from pulmo_ray.viewer.server import reach_notes, serving, wait_until_stopped
from pulmo_ray.viewer.view_site import view_site


def run(config: ViewConfig) -> Outcome:
    with view_site(config) as site, serving(site, config) as link_of:
        [token] = site.pages
        print(link_of(token), flush=True)
        say("Open that address in a browser. Whoever has it can see these slides. Ctrl-C stops.", *reach_notes(config))
        wait_until_stopped()
    return Outcome("The viewer has stopped.", pd.DataFrame())
