"""The stages of a study, in order."""

import platform
from importlib.metadata import version

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import write_document
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.outcome import Outcome, say, summary
from pulmo_ray.base.tables import write_csv
from pulmo_ray.cohort.findings import LabelCheck
from pulmo_ray.config.study import RunConfig
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.pipelines import extract
from pulmo_ray.pipelines.evaluate import evaluation
from pulmo_ray.pipelines.predict.driver import predict
from pulmo_ray.pipelines.run.dry_run import dry_run
from pulmo_ray.pipelines.run.stages import earlier_check, pretraining_of, require_external, run_check, run_pretraining
from pulmo_ray.pipelines.run.study import SETTINGS, SUMMARY, Study, StudyTask, read_study
from pulmo_ray.pipelines.run.survey import Survey, survey, weights_for
from pulmo_ray.pipelines.runtime.session import one_session
from pulmo_ray.pipelines.sweep.driver import sweep
from pulmo_ray.report.methods import pretraining_text
from pulmo_ray.report.page import write_page
from pulmo_ray.report.study import StudyPage

FORMAT = 1
_RECORDED = ("pulmo-ray", "ray", "torch", "timm", "peft", "numpy", "scipy", "pandas", "pyarrow", "openslide-python")


def run(config: RunConfig) -> Outcome:
    study = read_study(config)
    found = survey(study)
    if config.dry_run:
        return dry_run(study, found)
    _record(study)
    with one_session():
        work = _Work(study, found)
        work.check()
        work.pretrain()
        work.extract(study.development, [*found.encoders, *work.adapted])
        for name, task in study.tasks.items():
            work.task(name, task)
    page = work.page
    write_csv(storage.join(study.out, SUMMARY), table := page.summary())
    url = write_page(study.out, "Study report", page.lead, page.notes, page.sections())
    return Outcome(summary(page.lead + page.notes, report=url), table, list(dict.fromkeys(work.failures)))


def _record(study: Study) -> None:
    write_document(
        storage.join(study.out, SETTINGS),
        FORMAT,
        indent=1,
        versions={"python": platform.python_version()} | {name: version(name) for name in _RECORDED},
        cohorts={name: cohort.extract.model_dump(exclude={"encoder"}) for name, cohort in study.cohorts.items()},
        pretrain=study.pretrain and study.pretrain.model_dump(),
        tasks={name: task.sweep.model_dump() for name, task in study.tasks.items()},
    )


class _Work:
    """`adapted` has the pretrained encoder's folder, and `typed` gives each name in a store as --encoder takes it."""

    def __init__(self, study: Study, found: Survey) -> None:
        self.study, self.found, self.page = study, found, StudyPage(notes=study.notes)
        self.failures: list[str] = []
        self.adapted: list[str] = []
        self.checked: dict[str, pd.DataFrame] = {}
        self.typed = {encoder.spec.name: name for name, encoder in found.encoders.items()}

    def check(self) -> None:
        for name, cohort in self.study.cohorts.items():
            if (table := earlier_check(cohort.check, self.found.sources[name])) is None:
                say(f"Checking the {len(self.found.sources[name]):,} slides of {name}.")
                table = run_check(cohort.check, self.found.sources[name])
            self.checked[name] = table
        require_external(self.study, self.found, self.checked)

    def pretrain(self) -> None:
        if config := pretraining_of(self.study, self.found):
            say(f"Pretraining on {len(self.found.pretraining):,} slides.")
            outcome = run_pretraining(config, self.found, self.checked)
            self.failures += [f"pretraining: {failure}" for failure in outcome.failures]
            self.adapted = [config.out]
            self.typed[resolve_encoders(self.adapted)[0].spec.name] = config.out
            is_transductive = any(task.sweep.transductive for task in self.study.tasks.values())
            used = outcome.table[outcome.table["status"] == "done"]
            self.page.methods.append(pretraining_text(config, used["tiles"].sum(), len(used), is_transductive))

    def extract(self, cohort: str, encoders: list[str]) -> None:
        say(f"Extracting the features of {cohort}.")
        config, named = self.study.cohorts[cohort].extract, self.found.encoders
        weights = weights_for(config.weights, [named[name] for name in encoders if name in named])
        outcome = extract.run(config.model_copy(update={"encoder": encoders, "weights": weights}))
        self.failures += [f"{cohort}: {failure}" for failure in outcome.failures]
        self.page.add_slides(cohort, outcome.table)

    def _sweep_config(self, task: StudyTask) -> SweepConfig:
        adapted = [stored for stored, typed in self.typed.items() if typed in self.adapted]
        return task.sweep.model_copy(update={"encoder": [*self.found.encoders_of(task), *adapted]})

    def task(self, name: str, task: StudyTask) -> None:
        say(f"Sweeping {name}.")
        config, checked = self._sweep_config(task), self.checked[self.study.development]
        swept = sweep(config, self.found.slide_ids(self.study.development), self.found.pinned(name, task))
        self.failures += [f"{name}: {failure}" for failure in swept.failures]
        findings = LabelCheck(config.labels, config, list(checked["slide_id"])).findings(checked)
        notes = [*swept.notes, *(text for kind, text in findings if kind == "confounding")]
        self.page.add_task(
            name, self.study.development, swept.lead, notes, swept.metrics, swept.sections, swept.methods
        )
        for cohort in task.external:
            try:
                self._external(name, task, cohort, swept.encoder)
            except InputError as error:  # The models are trained, and deserve their report.
                self.failures.append(f"{name} on {cohort}: {error}")
                self.page.notes.append(f"{name} was not scored on {cohort}: {error}")

    def _external(self, name: str, task: StudyTask, cohort: str, encoder: str) -> None:
        from pulmo_ray.pipelines.sweep.results import evaluation_of

        self.extract(cohort, [self.typed[encoder]])
        say(f"Predicting {name} on {cohort}.")
        options, by = task.external[cohort]
        outcome, notes = predict(options, self.found.slide_ids(cohort))
        self.failures += [f"{cohort}: {failure}" for failure in outcome.failures]
        columns = options.model_dump(include={"labels", "slide_col", "patient_col"})
        scores = evaluation(evaluation_of(options.out, task.sweep, by=by, **columns))
        self.page.add_external(
            name, cohort, scores.lead, notes + scores.notes, scores.tables["metrics"], scores.sections
        )
