"""`pulmo evaluate`: predictions -> subgroups and thresholds -> tables -> page."""

from functools import partial

from pulmo_ray.base.manifest import output_folder
from pulmo_ray.base.outcome import Outcome, summary
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.evaluation.evaluation import evaluate_predictions, figure_names, table_files
from pulmo_ray.evaluation.prediction_table import read_predictions
from pulmo_ray.pipelines.runtime.tasks import open_mapper
from pulmo_ray.report.page import Section, page_files, write_page
from pulmo_ray.tasks.registry import task_of


def run(config: EvaluateConfig) -> Outcome:
    found, table, notes = read_predictions(config.predictions, config.patient_col, config.order)
    task = task_of(found)
    results = [*table_files(task, config), *page_files(figure_names(task, config.by))]
    with output_folder(config.out, "evaluate", results) as output:
        scored = evaluate_predictions(found, config, output, partial(open_mapper, address=config.address), table)
        notes += scored.notes
        sections = [*scored.sections, Section("Methods", scored.intervals)]
        page = write_page(output, "Evaluation", scored.lead, scored.cautions + notes, sections)
    lines = summary([*scored.lead, *notes], metrics=output.path("metrics.csv"), report=page)
    return Outcome(lines, scored.tables["metrics"])
