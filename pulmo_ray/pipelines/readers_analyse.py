"""`pulmo readers analyse`: reads -> results -> page."""

import pandas as pd

from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.config.stats import AnalyseConfig
from pulmo_ray.report.page import page_files, write_page
from pulmo_ray.report.readers import MAX_POINT_FIGURES, points_section, reader_sections
from pulmo_ray.stats.readers.analysis import analyse
from pulmo_ray.stats.readers.points import reader_points
from pulmo_ray.stats.readers.reads import read_reads
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import ALL, interval_text


def run(config: AnalyseConfig) -> Outcome:
    reads, notes = read_reads(config.reads)
    figures = ["odds_ratio", "reader_accuracy", "time_ratio", "outcomes"]
    figures += [f"readers_{number + 1}" for number in range(MAX_POINT_FIGURES)]
    with output_folder(
        config.out, "readers analyse", ["results.csv", "reader_points.csv", *page_files(figures)]
    ) as output:
        return _analyse(reads, notes, config, output)


def _analyse(reads: pd.DataFrame, notes: list[str], config: AnalyseConfig, output: Output) -> Outcome:
    results, skipped = analyse(reads, Resampler(config.resamples, config.permutations, config.seed))
    listing = output.write_csv("results.csv", results)

    accuracy = reads.groupby("assisted")["correct"].mean()
    odds = results[(results["analysis"] == "odds_ratio") & (results["group"] == ALL)].iloc[0]
    lead = [
        f"{len(reads):,} reads by {reads['reader'].nunique()} readers of {reads['case'].nunique():,} cases. "
        f"Accuracy {accuracy[False]:.1%} unassisted, {accuracy[True]:.1%} assisted.",
        f"Odds ratio {interval_text(odds['estimate'], odds['two_way_low'], odds['two_way_high'], 2)} with readers and "
        f"cases both random; {interval_text(odds['estimate'], odds['low'], odds['high'], 2)} by the paper's GEE.",
    ]
    points, curves = reader_points(reads)
    output.write_csv("reader_points.csv", points)
    sections = list(reader_sections(results))
    sections.insert(2, points_section(points, curves))
    page = write_page(output, "Reader study", lead, notes + skipped, sections)
    return Outcome(summary(lead + notes + skipped, results=listing, report=page), results)
