"""`pulmo readers assign`: readers and cases -> sequences -> each reader's order of cases."""

import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.tables import as_csv
from pulmo_ray.config.stats import AssignConfig
from pulmo_ray.report.page import Section, page_files, write_page
from pulmo_ray.stats.readers.assignment import allocate, read_cases, read_readers, schedule


def run(config: AssignConfig) -> Outcome:
    readers, cases = read_readers(config.readers, config.by), read_cases(config.cases)
    rng = np.random.default_rng(config.seed)
    allocation = allocate(readers, rng)
    reads = schedule(allocation, cases, rng)

    lead = f"{len(readers)} readers, {len(cases):,} cases and two periods: {len(reads):,} reads (seed {config.seed})."
    balance = allocation.groupby(list(allocation)[1:]).size().reset_index(name="readers")
    sections = [
        Section("Balance", "Readers are allocated at random within each stratum.", balance),
        Section("Allocation", "schedule.csv has each reader's order of cases in each period.", allocation),
    ]
    with output_folder(config.out, "readers assign", ["schedule.csv", "allocation.csv", *page_files()]) as output:
        listing, data = output.path("schedule.csv"), as_csv(reads)
        if storage.stat(listing) and storage.read(listing) != data:
            raise InputError(f"{listing} holds another schedule, which a study may be following. Use another --out.")
        output.write("schedule.csv", data)
        output.write_csv("allocation.csv", allocation)
        page = write_page(output, "Reader study schedule", [lead], [], sections)
    return Outcome(summary([lead], schedule=listing, report=page), reads)
