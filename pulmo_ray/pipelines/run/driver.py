"""The stages of a study, in order."""

import platform
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format
from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.manifest import Output, output_folder
from pulmo_ray.base.outcome import Outcome, say, summary
from pulmo_ray.cohort.findings import LabelCheck
from pulmo_ray.cohort.labels import read_clinical
from pulmo_ray.config.study import RunConfig
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.crossval.reporting import NOT_EXTERNAL
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.evaluation.evaluation import evaluate_predictions, figure_names
from pulmo_ray.evaluation.panel import panel_section, panel_table
from pulmo_ray.features.store import Store
from pulmo_ray.inference.cache import ANSWERS
from pulmo_ray.inference.models import PANEL, panel_file, read_models
from pulmo_ray.pipelines.extract.driver import extract
from pulmo_ray.pipelines.predict.driver import STATE, predict, result_files
from pulmo_ray.pipelines.run.dry_run import dry_run
from pulmo_ray.pipelines.run.stages import (
    EXTERNAL,
    earlier_check,
    pretraining_of,
    require_no_copies,
    run_check,
    run_pretraining,
)
from pulmo_ray.pipelines.runtime.session import one_session
from pulmo_ray.pipelines.runtime.tasks import open_mapper
from pulmo_ray.pipelines.sweep import sweep
from pulmo_ray.report.methods import pretraining_text
from pulmo_ray.report.page import page_files, write_page
from pulmo_ray.report.study import StudyPage
from pulmo_ray.study.plan import StudyPlan, plan_study, weights_for
from pulmo_ray.study.study import SETTINGS, SUMMARY, Study, StudyTask, read_study

FORMAT = Format(1)
_RECORDED = ("pulmo-ray", "ray", "torch", "timm", "peft", "numpy", "scipy", "pandas", "pyarrow", "openslide-python")


def run(config: RunConfig) -> Outcome:
    study = read_study(config)
    found = plan_study(study)
    if config.dry_run:
        return dry_run(study, found)
    with output_folder(study.out, "run", _result_files(study, found)) as output, one_session():
        _record(study, output)
        work = _Work(study, found)
        work.check()
        work.pretrain()
        work.extract(study.development, [*found.encoders, *work.adapted])
        for name, task in study.tasks.items():
            work.task(name, task)
        for panel, names in study.panels.items():
            work.panel(panel, names, output)
        page = work.page
        if dropped := _subfolders(output.path("tasks")) - study.tasks.keys() - study.panels.keys():
            page.notes.append(f"tasks/ also holds {format_list(sorted(dropped))}, which this study no longer has.")
        output.write_csv(SUMMARY, table := page.summary())
        url = write_page(output, "Study report", page.lead, page.notes, page.sections())
    return Outcome(summary(page.lead + page.notes, report=url), table, list(dict.fromkeys(work.failures)))


def _result_files(study: Study, found: StudyPlan) -> list[str]:
    figures = []
    for name, task in study.tasks.items():
        kind = found.cohorts[name].task
        figures += [
            f"{name}/{study.development}/{figure}" for figure in ["grid", "flow", *figure_names(kind, task.sweep.by)]
        ]
        for cohort, (_, by) in task.external.items():
            figures += [f"{name}/{cohort}/{figure}" for figure in figure_names(kind, by)]
    panels = [f"tasks/{panel}/{name}" for panel in study.panels for name in ("panel.csv", PANEL)]
    return [SUMMARY, SETTINGS, *panels, *page_files([*figures, *(f"{panel}/panel" for panel in study.panels)])]


def _subfolders(folder: str) -> set[str]:
    paths = (file.url.removeprefix(f"{folder}/") for file in storage.list_files(folder))
    return {path.partition("/")[0] for path in paths if "/" in path}


def _record(study: Study, output: Output) -> None:
    settings = {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _RECORDED},
        "cohorts": {
            name: cohort.slides.extract.model_dump(exclude={"encoder"}) if cohort.slides else {"features": cohort.store}
            for name, cohort in study.cohorts.items()
        },
        "pretrain": study.pretrain and study.pretrain.model_dump(),
        "tasks": {name: task.sweep.model_dump() for name, task in study.tasks.items()},
    }
    output.write(SETTINGS, FORMAT.encode(settings, indent=1))


class _Work:
    """A study as it runs.

    `adapted` has the pretrained encoder's folder, and `typed` gives each name in a store as --encoder takes it.
    """

    def __init__(self, study: Study, found: StudyPlan) -> None:
        self.study, self.found, self.page = study, found, StudyPage(notes=study.notes)
        self.failures: list[str] = []
        self.adapted: list[str] = []
        self.checked: dict[str, pd.DataFrame] = {}
        self.metrics: dict[str, pd.DataFrame] = {}
        self.typed = {encoder.spec.name: name for name, encoder in found.encoders.items()}

    def check(self) -> None:
        for name, cohort in self.study.with_slides.items():
            if (table := earlier_check(cohort.check, self.found.sources[name])) is None:
                say(f"Checking {pluralize(len(self.found.sources[name]), 'slide')} of {name}.")
                table = run_check(cohort.check, self.found.sources[name], self.found.notes[name])
            self.page.notes += [f"{name}: {note}" for note in self.found.notes[name]]
            self.checked[name] = table
        require_no_copies(self.study, self.found, self.checked)

    def pretrain(self) -> None:
        if config := pretraining_of(self.study, self.found, self.checked):
            say(f"Pretraining on {pluralize(len(self.found.pretraining), 'slide')}.")
            outcome = run_pretraining(config, self.found, self.checked)
            self.failures += [f"pretraining: {failure}" for failure in outcome.failures]
            self.adapted = [config.out]
            self.typed[resolve_encoders(self.adapted)[0].spec.name] = config.out
            is_transductive = any(task.sweep.transductive for task in self.study.tasks.values())
            used = outcome.table[outcome.table["status"] == "done"]
            self.page.methods.append(pretraining_text(config, used["tiles"].sum(), len(used), is_transductive))

    def extract(self, cohort: str, encoders: list[str]) -> None:
        if cohort not in self.study.with_slides:
            return
        say(f"Extracting the features of {cohort}.")
        config, named = self.study.with_slides[cohort].extract, self.found.encoders
        weights = weights_for(config.weights, [named[name] for name in encoders if name in named])
        config, home = config.model_copy(update={"encoder": encoders, "weights": weights}), self.study.development
        outcome = extract(config, self.found.sources[cohort], [], like=Store(self.study.cohorts[home].store))
        self.failures += [f"{cohort}: {failure}" for failure in outcome.failures]
        self.page.notes += [f"{cohort}: {line}" for line in outcome.summary.splitlines() if "tissue finder" in line]
        self.page.add_slides(cohort, outcome.table)

    def _sweep_config(self, name: str, task: StudyTask) -> SweepConfig:
        adapted = [stored for stored, typed in self.typed.items() if typed in self.adapted]
        return task.sweep.model_copy(update={"encoder": [*self.found.stored[name], *adapted]})

    def task(self, name: str, task: StudyTask) -> None:
        say(f"Sweeping {name}.")
        config, checked = self._sweep_config(name, task), self.checked.get(self.study.development)
        swept = sweep(config, self.found.ids[self.study.development], self.found.pinned(name, task))
        self.failures += [f"{name}: {failure}" for failure in swept.failures]
        self.metrics[name] = swept.metrics
        findings = (
            () if checked is None else LabelCheck(config.labels, config, list(checked["slide_id"])).findings(checked)
        )
        notes = [*swept.cautions, *([] if task.external else [NOT_EXTERNAL]), *swept.notes]
        notes += [*(text for kind, text in findings if kind == "confounding")]
        self.page.add_task(
            name,
            self.study.development,
            swept.brief,
            swept.lead,
            notes,
            swept.metrics,
            [*swept.sections, swept.tripod],
            swept.methods,
        )
        externals = storage.join(config.out, "external")
        unscored = _subfolders(externals)
        for cohort in task.external:
            try:
                self._external(name, task, cohort, swept.encoder)
                unscored.discard(cohort)
            except InputError as error:  # The models are trained, and deserve their report.
                self.failures.append(f"{name} on {cohort}: {error}")
                self.page.notes.append(f"{name} was not scored on {cohort}: {error}")
        for cohort in unscored:  # Its earlier results are of an earlier model.
            with output_folder(storage.join(externals, cohort), EXTERNAL, results=[]) as output:
                if output.has_earlier_run:
                    storage.delete(output.path(ANSWERS))
            storage.remove_empty_folders(output.url, below=config.out)

    def panel(self, panel: str, names: list[str], output: Output) -> None:
        kind = type(self.found.cohorts[names[0]].task)
        table = panel_table({str(self.study.tasks[name].sweep.target): self.metrics[name] for name in names}, kind)
        folders = [name.removeprefix(f"{panel}/") for name in names]
        output.write_csv(f"tasks/{panel}/panel.csv", table.assign(folder=folders))
        output.write(f"tasks/{panel}/{PANEL}", panel_file(folders))
        self.page.panels.append(replace(panel_section(table, kind, f"{panel}/panel"), title=f"Panel: {panel}"))

    def _external(self, name: str, task: StudyTask, cohort: str, encoder: str) -> None:
        from pulmo_ray.crossval.sweep_results import evaluation_of

        self.extract(cohort, [self.typed.get(encoder, encoder)])
        say(f"Predicting {name} on {cohort}.")
        options, by = task.external[cohort]
        columns = options.model_dump(include={"labels", "slide_col", "patient_col"})
        table = read_clinical(options.labels or "", options, *task.sweep.covariates)
        columns["covariates"] = [name for name in task.sweep.covariates if table.find(name)]
        config, models = evaluation_of(options.out, task.sweep, by=by, **columns), read_models(options)
        with output_folder(options.out, EXTERNAL, result_files(models), STATE) as output:
            predicted = predict(models, options, output, self.found.ids[cohort])
            if not len(predicted.predictions):
                raise InputError("none of its slides has a prediction.")
            scores = evaluate_predictions(
                predicted.predictions,
                config,
                output,
                partial(open_mapper, address=config.address),
                None,
                options.time_label,
            )
        self.failures += [f"{cohort}: {failure}" for failure in predicted.outcome.failures]
        lead, notes = "\n".join(scores.lead), scores.cautions + predicted.notes + scores.notes
        self.page.add_external(name, cohort, lead, notes, scores.tables["metrics"], scores.sections)
