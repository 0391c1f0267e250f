"""From a sweep's trials to its tables and the sections of its report."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import pluralize
from pulmo_ray.base.manifest import Output
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.crossval.baselines import NAMES, Baselines, baseline_file
from pulmo_ray.crossval.cases import case_sections
from pulmo_ray.crossval.model_folder import ensemble_files, write_ensemble
from pulmo_ray.crossval.monitor import board_path
from pulmo_ray.crossval.outputs import Outputs, out_of_fold
from pulmo_ray.crossval.plan import COHORT_FILES
from pulmo_ray.crossval.reporting import against_baselines, tripod_answers
from pulmo_ray.crossval.results import write_cohort
from pulmo_ray.crossval.sweep_state import SweepState
from pulmo_ray.evaluation.comparison import COLUMNS, compare
from pulmo_ray.evaluation.evaluation import OpenMapper, evaluate_predictions, figure_names, table_files
from pulmo_ray.evaluation.metrics import headline_estimate, over_folds
from pulmo_ray.mil.registry import aggregator_spec
from pulmo_ray.report import sweep as report
from pulmo_ray.report.methods import fitting_text, training_text
from pulmo_ray.report.page import Section, page_files
from pulmo_ray.report.tripod import checklist, tripod_section
from pulmo_ray.stats.predictions import Predictions
from pulmo_ray.stats.resampling import Resampler
from pulmo_ray.stats.scores import overall_rows


@dataclass(frozen=True)
class SweepResult:
    """What a sweep gives its page, or a study's. `brief` is the gist of `lead`, and `encoder` the leader's."""

    lead: list[str]
    brief: list[str]
    notes: list[str]
    sections: list[Section]
    methods: str
    leaderboard: pd.DataFrame
    metrics: pd.DataFrame
    encoder: str
    failures: list[str]
    cautions: list[str]
    tripod: Section


def sweep_files(state: SweepState, config: SweepConfig) -> list[str]:
    """Every result that the sweep may write."""
    data, configurations = state.data, state.grid.values()
    return [
        *COHORT_FILES,
        *("leaderboard.csv", "selection.csv", "comparisons.csv", "baselines.csv", "tripod.csv"),
        *ensemble_files(config),
        *table_files(data.task, evaluation_of(config.out, config)),
        *page_files(["grid", "flow", *figure_names(data.task, config.by)]),
        *map(baseline_file, NAMES),
        *(configuration.predictions for configuration in configurations),
        *(board_path(configuration, fold) for configuration in configurations for fold in range(data.folds)),
    ]


def write_sweep_results(
    state: SweepState, baselines: Baselines, linear: Sequence[Outputs], output: Output, open_mapper: OpenMapper
) -> SweepResult:
    config = state.config
    data, chosen, names = state.data, state.chosen(), state.complete
    models, leader = baselines.predictions(state.outputs(chosen), linear), state.grid[names[0]]
    selected, others = next(iter(models.values())), list(models)[1:]
    notes = write_cohort(data, selected, output)
    notes += write_ensemble(leader, state.fits(names[0]), baselines, config, output)
    tested = {name: out_of_fold(data, state.outputs([name] * data.folds)) for name in names}
    for name, found in tested.items():
        output.write_csv(state.grid[name].predictions, found.frame())

    metrics = data.task.main_metrics
    with open_mapper(len(names) * data.task.work_per_resample(selected) * len(metrics) * config.permutations) as share:
        resampler = Resampler(config.resamples, config.permutations, config.seed, map=share)
        tests = compare(tested, metrics, resampler, against_first=True) if names[1:] else pd.DataFrame(columns=COLUMNS)
        tables = {
            "leaderboard": _leaderboard(state, tested, tests, resampler),
            "selection": _selection(state, chosen),
            "comparisons": tests,
        }
        for name, table in tables.items():
            output.write_csv(f"{name}.csv", table)
        if others:
            tables["baselines"] = baselines.write(models, resampler, output)[0]

    scores = evaluate_predictions(
        selected, evaluation_of(config.out, config), output, open_mapper, None, config.time_label
    )
    headline, calls = scores.lead
    lead = [*data.description, headline if names[1:] else f"{names[0]}: {headline}", calls]
    cautions, comparison = list(scores.cautions), list[str]()
    if others:
        comparison, warnings = against_baselines(tables["baselines"], data.task.chance)
        comparison = baselines.lead(tables["baselines"]) or comparison
        lead += comparison
        cautions += warnings
    if names[1:]:
        lead.append(f"Each fold chose among {len(state.grid):,} configurations on its validation rows.")
        lead.append(f"The leader over all folds, which is the saved model, is {names[0]}.")
    spreads = pd.concat({name: over_folds(found, metrics) for name, found in tested.items()}, names=["name"])
    cohort = data.cohort
    sections = [
        report.flow_section(cohort.samples, cohort.splits, cohort.unmatched, cohort.slide_count, cohort.row_count),
        *scores.sections,
        *case_sections(state),
        *report.sweep_sections(tables, spreads.reset_index("name"), data.task.headline, state.failure_texts),
    ]
    recipes = [features.recipe for features in data.features.values()]
    aggregators = {c.aggregator: aggregator_spec(c.aggregator).is_solver for c in state.grid.values()}
    methods = training_text(config, recipes, aggregators, len(state.grid), selected, others)
    facts = tables["leaderboard"], scores.tables["metrics"], leader.encoder, state.failure_texts
    brief = [data.description[0], headline, calls, *comparison]
    fitting = " ".join(fitting_text(config, data.task, aggregators))
    output.write_csv("tripod.csv", tripod := checklist(tripod_answers(data, config, scores, names[0], fitting)))
    return SweepResult(lead, brief, notes + scores.notes, sections, methods, *facts, cautions, tripod_section(tripod))


def evaluation_of(folder: str, config: SweepConfig, **changes: object) -> EvaluateConfig:
    """Make the options with which a sweep's predictions, or an external cohort's in `folder`, are scored."""
    values = config.model_dump(
        include={"by", "covariates", "horizon", "positive", "resamples", "seed", "address", "slide_col", "patient_col"}
    )
    values |= {"labels": config.labels, "predictions": storage.join(folder, "predictions.csv"), "out": folder} | changes
    return EvaluateConfig(**values | ({} if values["by"] or values["covariates"] else {"labels": None}))


def _leaderboard(
    state: SweepState, tested: dict[str, Predictions], tests: pd.DataFrame, resampler: Resampler
) -> pd.DataFrame:
    means, metric = state.means(), state.data.task.headline
    main = overall_rows(tests[tests["metric"] == metric]).set_index("b")
    names = [*tested, *(name for name in state.grid if name not in tested)]
    table = pd.DataFrame([state.grid[name].facts for name in names], names)
    scores = {name: headline_estimate(found, resampler) for name, found in tested.items()}
    table = table.join(means["validation"]).join(pd.DataFrame(scores, ["test", "low", "high"]).T)
    table = table.join(means["seconds"].round(2)).join(means["loss"].rename("validation_loss"))
    table = table.join(main[["difference", "p", "p_adjusted"]])
    pruned = means["pruned"].reindex(names, fill_value=0)
    status = [
        "failed" if name not in tested else f"pruned in {pluralize(pruned[name], 'fold')}" if pruned[name] else "done"
        for name in names
    ]
    files = [state.grid[name].predictions if name in tested else "" for name in names]
    return table.assign(status=status, name=names, predictions=files).reset_index(drop=True)


def _selection(state: SweepState, chosen: list[str]) -> pd.DataFrame:
    results = [state.results[name, fold] for fold, name in enumerate(chosen)]
    table = pd.DataFrame([{"fold": fold} | state.grid[name].facts for fold, name in enumerate(chosen)])
    return table.assign(
        validation=[r.validation for r in results], validation_loss=[r.loss for r in results], name=chosen
    )
