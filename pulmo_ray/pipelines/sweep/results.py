"""From the standings to a sweep's tables and the sections of its report."""

from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import many
from pulmo_ray.base.manifest import Output
from pulmo_ray.base.predictions import Classified, Predictions
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.pipelines.evaluate import evaluation, figure_names, table_files
from pulmo_ray.pipelines.runtime.tasks import cells_of, mapper
from pulmo_ray.pipelines.sweep.baselines import NAMES, Baselines, baseline_file
from pulmo_ray.pipelines.sweep.cases import case_sections
from pulmo_ray.pipelines.sweep.monitor import board_path
from pulmo_ray.pipelines.sweep.standings import Standings
from pulmo_ray.pipelines.train.plan import COHORT_FILES
from pulmo_ray.pipelines.train.results import out_of_fold, write_cohort, write_ensemble
from pulmo_ray.report import sweep as report
from pulmo_ray.report.methods import training_text
from pulmo_ray.report.page import Section, page_files
from pulmo_ray.stats.comparison import COLUMNS, compare, overall_rows
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import headline_estimate, headline_metric, over_folds


@dataclass(frozen=True)
class Swept:
    """`encoder` is the leader's."""

    lead: list[str]
    notes: list[str]
    sections: list[Section]
    methods: str
    leaderboard: pd.DataFrame
    metrics: pd.DataFrame
    encoder: str
    failures: list[str]


def result_files(standings: Standings, config: SweepConfig) -> list[str]:
    """Every result that the sweep may write."""
    task, configurations = standings.task, standings.grid.values()
    return [
        *COHORT_FILES,
        *("leaderboard.csv", "selection.csv", "comparisons.csv", "baselines.csv"),
        *table_files(task.truth, evaluation_of(config.out, config)),
        *page_files(["grid", *figure_names(task.truth, config.by)]),
        *map(baseline_file, NAMES),
        *(configuration.predictions for configuration in configurations),
        *(board_path(configuration, fold) for configuration in configurations for fold in range(task.folds)),
    ]


def write_results(standings: Standings, baselines: Baselines, config: SweepConfig, output: Output) -> Swept:
    task, chosen, names = standings.task, standings.chosen(), standings.complete
    selected, leader = out_of_fold(task, standings.outputs(chosen)), standings.grid[names[0]]
    fits = standings.fits(names[0])
    notes = write_cohort(task, selected, output) + write_ensemble(leader.plan, fits, config)
    tested = {name: out_of_fold(task, standings.outputs([name] * task.folds)) for name in names}
    others = baselines.predictions(standings.outputs(chosen))
    files = {standings.grid[name].predictions: found for name, found in tested.items()}
    for path, found in (files | {baseline_file(name): found for name, found in others.items()}).items():
        output.write_csv(path, found.frame())

    metrics = report.PAPER_METRICS if isinstance(selected, Classified) else (headline_metric(selected),)
    with mapper(len(names) * cells_of(selected) * len(metrics) * config.permutations, config.address) as share:
        resampler = Resampler(config.resamples, config.permutations, config.seed, map=share)
        tests = compare(tested, metrics, resampler, against_first=True) if names[1:] else pd.DataFrame(columns=COLUMNS)
        tables = {
            "leaderboard": _leaderboard(standings, tested, tests, resampler),
            "selection": _selection(standings, chosen),
            "comparisons": tests,
        } | ({"baselines": baselines.table(selected, others, resampler)} if others else {})
    if others:
        tables["baselines"]["predictions"] = tables["baselines"]["model"].map({n: baseline_file(n) for n in others})
    for name, table in tables.items():
        output.write_csv(f"{name}.csv", table)

    scores = evaluation(selected, None, evaluation_of(config.out, config), output)
    headline, calls = scores.lead
    lead = [*task.description, headline if names[1:] else f"{names[0]}: {headline}", calls]
    if names[1:]:
        lead.append(f"Each fold chose among {len(standings.grid):,} configurations on its validation rows.")
        lead.append(f"The leader over all folds, which is the saved model, is {names[0]}.")
    spreads = pd.concat({name: over_folds(found, metrics) for name, found in tested.items()}, names=["name"])
    sections = [
        report.cohort_section(task.cohort.samples, task.cohort.unmatched),
        *report.sweep_sections(tables, spreads.reset_index("name"), headline_metric(selected), standings.failure_texts),
        *scores.sections,
        *case_sections(standings),
    ]
    recipes = [features.recipe for features in task.features.values()]
    aggregators = list(dict.fromkeys(c.plan.aggregator for c in standings.grid.values()))
    methods = training_text(config, recipes, aggregators, len(standings.grid), selected, list(others))
    facts = tables["leaderboard"], scores.tables["metrics"], leader.encoder, standings.failure_texts
    return Swept(lead, notes + scores.notes, sections, methods, *facts)


def evaluation_of(folder: str, config: SweepConfig, **changes: object) -> EvaluateConfig:
    """For the predictions.csv in `folder`."""
    values = config.model_dump(include={"by", "positive", "resamples", "seed", "address", "slide_col", "patient_col"})
    values |= {"labels": config.labels, "predictions": storage.join(folder, "predictions.csv"), "out": folder} | changes
    return EvaluateConfig(**values | ({} if values["by"] else {"labels": None}))


def _leaderboard(
    standings: Standings, tested: dict[str, Predictions], tests: pd.DataFrame, resampler: Resampler
) -> pd.DataFrame:
    means, metric = standings.means(), headline_metric(standings.task.truth)
    main = overall_rows(tests[tests["metric"] == metric]).set_index("b")
    names = [*tested, *(name for name in standings.grid if name not in tested)]
    table = pd.DataFrame([standings.grid[name].facts for name in names], names)
    scores = {name: headline_estimate(found, resampler) for name, found in tested.items()}
    table = table.join(means["validation"]).join(pd.DataFrame(scores, ["test", "low", "high"]).T)
    table = table.join(means["seconds"].round(2)).join(means["loss"].rename("validation_loss"))
    table = table.join(main[["difference", "p", "p_adjusted"]])
    pruned = means["pruned"].reindex(names, fill_value=0)
    status = [
        "failed" if name not in tested else f"pruned in {many(pruned[name], 'fold')}" if pruned[name] else "done"
        for name in names
    ]
    files = [standings.grid[name].predictions if name in tested else "" for name in names]
    return table.assign(status=status, name=names, predictions=files).reset_index(drop=True)


def _selection(standings: Standings, chosen: list[str]) -> pd.DataFrame:
    results = [standings.results[name, fold] for fold, name in enumerate(chosen)]
    table = pd.DataFrame([{"fold": fold} | standings.grid[name].facts for fold, name in enumerate(chosen)])
    return table.assign(
        validation=[r.validation for r in results], validation_loss=[r.loss for r in results], name=chosen
    )
