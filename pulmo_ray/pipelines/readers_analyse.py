"""`pulmo readers analyse`: reads -> results -> page."""

from pulmo_ray.base import storage
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.base.tables import write_csv
from pulmo_ray.config.stats import AnalyseConfig
from pulmo_ray.report.page import write_page
from pulmo_ray.report.readers import reader_sections
from pulmo_ray.stats.readers.analysis import analyse
from pulmo_ray.stats.readers.reads import read_reads
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, interval_text


def run(config: AnalyseConfig) -> Outcome:
    reads, notes = read_reads(config.reads)
    results, skipped = analyse(reads, Resampler(config.resamples, config.permutations, config.seed))
    write_csv(listing := storage.join(config.out, "results.csv"), results)

    accuracy = reads.groupby("assisted")["correct"].mean()
    odds = results[(results["analysis"] == "odds_ratio") & (results["group"] == ALL)].iloc[0]
    lead = [
        f"{len(reads):,} reads by {reads['reader'].nunique()} readers of {reads['case'].nunique():,} cases. "
        f"Accuracy {accuracy[False]:.1%} unassisted, {accuracy[True]:.1%} assisted.",
        f"Odds ratio {interval_text(odds['estimate'], odds['two_way_low'], odds['two_way_high'], 2)} with readers and "
        f"cases both random; {interval_text(odds['estimate'], odds['low'], odds['high'], 2)} by the paper's GEE.",
    ]
    page = write_page(config.out, "Reader study", lead, notes + skipped, list(reader_sections(results)))
    return Outcome(summary(lead + notes + skipped, results=listing, report=page), results)
