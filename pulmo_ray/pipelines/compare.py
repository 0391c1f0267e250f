"""`pulmo compare`: tables of predictions -> aligned models -> tests -> page."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.names import short_names
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.cohort.overlap import Roster, find_overlap
from pulmo_ray.config.stats import CompareConfig
from pulmo_ray.evaluation.alignment import aligned
from pulmo_ray.evaluation.comparison import compare
from pulmo_ray.evaluation.prediction_table import read_predictions
from pulmo_ray.pipelines.runtime.tasks import open_mapper
from pulmo_ray.report.evaluation import comparison_sections
from pulmo_ray.report.page import p_text, page_files, write_page
from pulmo_ray.stats.metrics import metric_name
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import interval_text, overall_rows
from pulmo_ray.tasks.registry import task_of

MAX_MODELS, _PRINTED_PAIRS = 100, 10


def run(config: CompareConfig) -> Outcome:
    if not 2 <= len(config.predictions) <= MAX_MODELS:
        raise InputError(f"Give 2 to {MAX_MODELS} tables of predictions, not {len(config.predictions)}.")
    models: dict[str, Predictions] = {}
    notes = []
    for name, url in zip(short_names(config.predictions), config.predictions, strict=True):
        found, _, remarks = read_predictions(url, config.patient_col, config.order)
        first = next(iter(models.values()), found)
        models[name] = aligned(first, found, (config.predictions[0], url), paired=not config.independent)
        notes += [f"{name}: {remark}" for remark in remarks]
    task = task_of(first)
    metrics: list[str] = list(dict.fromkeys(config.metric)) or [task.headline]
    if wrong := [metric for metric in metrics if metric not in task.metrics]:
        raise InputError(f"--metric {wrong[0]} does not apply to {config.predictions[0]}.")
    if not config.independent and not first.has_independent_rows and "auc" in metrics:
        notes.append("DeLong's test is left out: it needs one sample to a patient.")

    if config.independent:
        tables = list(models.values())
        earlier = [Roster.of(np.concatenate([t.patient for t in tables[:count]])) for count in range(1, len(tables))]
        overlaps = [find_overlap(roster, table.patient) for roster, table in zip(earlier, tables[1:], strict=True)]
        if shared := sum(len(overlap.ids) + len(overlap.public_ids) for overlap in overlaps):
            notes.append(
                f"{shared:,} patient ids recur between the tables. --independent takes them for different people."
            )

    results = ["comparisons.csv", *page_files(f"difference_{metric}" for metric in metrics)]
    with output_folder(config.out, "compare", results) as output:
        return _write_results(_test(models, metrics, config), notes, config, output)


def _test(models: dict[str, Predictions], metrics: Sequence[str], config: CompareConfig) -> pd.DataFrame:
    pairs = len(models) - 1 if config.against_first else len(models) * (len(models) - 1) / 2
    # Holm's adjustment multiplies the smallest p by the number of pairs.
    permutations = config.permutations if "permutations" in config.model_fields_set else max(10_000, int(50 * pairs))
    swaps = 0 if config.independent else pairs * permutations * sum(0.1 if m == "auc" else 1 for m in metrics)
    work = max(task_of(found).work_per_resample(found) for found in models.values())
    with open_mapper(work * (len(models) * config.resamples + swaps), config.address) as share:
        resampler = Resampler(config.resamples, permutations, config.seed, config.intervals == "percentile", share)
        choices = {"paired": not config.independent, "against_first": config.against_first, "wilcoxon": config.wilcoxon}
        return compare(models, metrics, resampler, **choices)


def _write_results(table: pd.DataFrame, notes: list[str], config: CompareConfig, output: Output) -> Outcome:
    listing = output.write_csv("comparisons.csv", table)
    main = overall_rows(table).head(_PRINTED_PAIRS)
    lead = [
        f"{row.a} − {row.b}: {metric_name(row.metric)} {interval_text(row.difference, row.low, row.high)}, "
        f"adjusted p {p_text(row.p_adjusted) or 'undefined'}{('. ' if row.note else '')}{row.note}"
        for row in main.itertuples()
    ]
    design = "Each cohort's patients are resampled apart" if config.independent else "Tests are paired on patients"
    method = (
        f"{design}, with {config.resamples:,} resamples, and widened where predictions are cross-validated. "
        "Adjusted p is Holm's, over the pairs within one class and test."
    )
    page = write_page(output, "Comparison", lead, notes, list(comparison_sections(table, method)))
    return Outcome(summary(lead + notes, comparisons=listing, report=page), table)
