"""A study as the configs of its stages. Nothing here looks beyond the file."""

from dataclasses import dataclass
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.errors import suggest
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.cohort.panel import split_panel
from pulmo_ray.config.cohort import OUTCOME_OPTIONS, LabelOptions, SplitOptions
from pulmo_ray.config.options import Options, overwritten
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.config.pretrain import PretrainConfig
from pulmo_ray.config.slides import CheckConfig, EncodeOptions, ExtractConfig, TilingOptions
from pulmo_ray.config.study import ExternalOptions, RunConfig
from pulmo_ray.config.train import DEVELOPMENT, SweepConfig
from pulmo_ray.crossval.grid import points_of
from pulmo_ray.slides.preview import names_own_masks
from pulmo_ray.study.study_file import Scope, located, read_named, read_root, read_scope

OWN_FILES = SUMMARY, SETTINGS = "summary.csv", "settings.json"
_TASK = SweepConfig.model_fields.keys() - {"store", "labels", "out", "cohort", "address", "panel"}
_COHORT = {
    "slides",
    "features",
    "assume_recipe",
    "labels",
    "mpp",
    "masks",
    "mask_origin",
    "tasks",
    "by",
    "ids_coincide",
    *LabelOptions.model_fields,
}
_SHARED = _TASK | EncodeOptions.model_fields.keys() - {"slides", "masks"} | {"out", "workers", "note"}
_PRETRAIN = PretrainConfig.model_fields.keys() - {"out", "address"}
# Of the shared keys, pretraining takes these. Its batch and learning rate are not those of the slide-level models.
_INHERITED = {*EncodeOptions.model_fields, "seed", "workers", "slide_col", "patient_col"}
_LABELLING = {*LabelOptions.model_fields, "labels", "transductive", "device", "address", "cache_gb", "assume_recipe"}
_COMPATIBLE = {"folds", "holdout_by"}
_DESIGNS = SplitOptions.model_fields.keys() - {"seed"}


@dataclass(frozen=True)
class SlideStages:
    """What makes features of a cohort's slides. `extract` has the encoders of every task."""

    check: CheckConfig
    extract: ExtractConfig


@dataclass(frozen=True)
class StudyCohort:
    """One cohort of a study. `slides` is None for a cohort that was given as features."""

    scope: Scope
    store: str
    slides: SlideStages | None


@dataclass(frozen=True)
class StudyTask:
    """One task of a study.

    `external` has, by cohort, how to predict it and its subgroups. A target of a `panel` has its name.
    """

    scope: Scope
    sweep: SweepConfig
    external: dict[str, tuple[PredictConfig, list[str]]]
    panel: str | None = None


@dataclass(frozen=True)
class Study:
    out: str
    shared: Scope
    development: str
    cohorts: dict[str, StudyCohort]
    tasks: dict[str, StudyTask]
    pretrain: PretrainConfig | None
    pretrain_scope: Scope | None

    @property
    def with_slides(self) -> dict[str, SlideStages]:
        return {name: cohort.slides for name, cohort in self.cohorts.items() if cohort.slides}

    @property
    def panels(self) -> dict[str, list[str]]:
        """The names of each panel's tasks."""
        names = dict.fromkeys(task.panel for task in self.tasks.values() if task.panel)
        return {panel: [name for name, task in self.tasks.items() if task.panel == panel] for panel in names}

    @property
    def notes(self) -> list[str]:
        return _listed(self.shared.values.get("note"))


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _config(kind: type[Options], *layers: dict[str, Any]) -> Any:
    """Later layers override earlier ones, except that every layer's `where` holds."""
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & _DESIGNS:  # A task's way of splitting replaces the study's.
            keeps = _COMPATIBLE if layer.keys() & _DESIGNS <= _COMPATIBLE else set()
            values = {key: value for key, value in values.items() if key not in _DESIGNS - keeps}
        values |= layer | (
            {"where": _listed(values.get("where")) + _listed(layer["where"])} if "where" in layer else {}
        )
    if values.get("precision") in ("bf16", "fp16") and kind in (SweepConfig, PretrainConfig):
        del values["precision"]  # Those are choices for encoding.
    return kind.parse({key: value for key, value in values.items() if key in kind.model_fields})


def read_study(config: RunConfig) -> Study:
    url = config.study
    shared = read_scope(url, read_root(url), _SHARED, ("cohorts", "tasks", "pretrain"))
    shared.values |= {name: value for name, value in [("out", config.out), ("address", config.address)] if value}
    shared.require("cohorts", "tasks", "out")
    scopes, task_scopes = (
        read_named(url, shared.inner["cohorts"], _COHORT),
        read_named(url, shared.inner["tasks"], _TASK),
    )
    pretraining = read_scope(url, shared.inner["pretrain"], _PRETRAIN) if "pretrain" in shared.inner else None
    development = DEVELOPMENT if len(scopes) > 1 else next(iter(scopes))
    if development not in scopes:
        raise shared.error(f"of several cohorts, the one to train on must be called '{DEVELOPMENT}'.", "cohorts")
    if "tasks" in scopes[development].values:
        raise scopes[development].error("every task is trained on this cohort. Leave out `tasks`.", "tasks")
    if shared.values.get("workers", "1") != "1" and not pretraining:
        raise shared.error(
            "here `workers` is for pretraining. To share each of a task's fits, give it in that task.", "workers"
        )
    results = [storage.join(shared.values["out"], name) for name in OWN_FILES]
    for scope in [shared, *scopes.values(), *task_scopes.values(), *filter(None, [pretraining])]:
        if found := overwritten(scope.values, results):
            raise scope.error("this is an input, and a result would overwrite it. Use another `out`.", found[0])

    encoders = {name: _listed((shared.values | scope.values).get("encoder")) for name, scope in task_scopes.items()}
    if pretraining and (stored := [scope for scope in scopes.values() if "features" in scope.values]):
        raise stored[0].error("the adapted encoder needs this cohort's `slides`. Give them, or leave out `pretrain`.")
    if not pretraining and not all(encoders.values()) and "features" not in scopes[development].values:
        raise shared.error("'encoders' is missing here.")
    every = list(dict.fromkeys(encoder for own in encoders.values() for encoder in own))
    cohorts = {name: _cohort(name, scope, shared, every or ["none"], task_scopes) for name, scope in scopes.items()}
    tasks: dict[str, StudyTask] = {}
    for name, scope in task_scopes.items():
        tasks |= _tasks(name, scope, shared, development, cohorts)
    pretrain = _pretrain(pretraining, shared, scopes[development], every) if pretraining else None
    return Study(shared.values["out"], shared, development, cohorts, tasks, pretrain, pretraining)


def _cohort(name: str, scope: Scope, shared: Scope, encoders: list[str], tasks: dict[str, Scope]) -> StudyCohort:
    scope.require("features" if "features" in scope.values else "slides", "labels")
    for task in set(_listed(scope.values.get("tasks"))) - tasks.keys():
        raise scope.error(f"there is no task '{task}'. {suggest(task, tasks)}", "tasks")
    if len(_listed(scope.values.get("tasks", list(tasks)))) > 1:
        for key in (key for key in OUTCOME_OPTIONS if key in scope.values):
            raise scope.error(
                f"'{key}' would hold for several tasks. List this cohort once for each, with its `tasks`.", key
            )
    if "features" in scope.values:
        for key in scope.values.keys() & {"slides", "mpp", "masks", "mask_origin"}:
            raise scope.error(f"a cohort of `features` takes no `{key}`.", key)
        return StudyCohort(scope, scope.values["features"], None)
    if names_own_masks(scope.values.get("masks"), storage.join(shared.values["out"], "check", name)):
        del scope.values["masks"]
    out, values = shared.values["out"], shared.values | scope.values
    values = {key: value for key, value in values.items() if key in EncodeOptions.model_fields}
    with located(scope, shared):
        tiling = dict(_config(TilingOptions, values))
        # Features of two tilings cannot share a store.
        store = name + (f"-{format_1_key(tiling)[:8]}" if tiling != dict(TilingOptions()) else "")
        check = _config(CheckConfig, values, {"out": storage.join(out, "check", name)})
        extract = _config(ExtractConfig, values, {"encoder": encoders, "out": storage.join(out, "stores", store)})
    return StudyCohort(scope, extract.out, SlideStages(check, extract))


def _tasks(
    name: str, scope: Scope, shared: Scope, development: str, cohorts: dict[str, StudyCohort]
) -> dict[str, StudyTask]:
    """Make a task, or one for each target of a panel. A cohort's own keys override the task's."""
    out, home = storage.join(shared.values["out"], "tasks", name), cohorts[development]
    with located(scope, home.scope, shared):
        places = {"store": home.store, "out": out, "cohort": development}
        inherited = {key: value for key, value in shared.values.items() if key != "workers"}
        sweep = _config(SweepConfig, inherited, scope.values, home.scope.values, places)
        points_of(sweep)
        sweeps = {f"{name}/{folder}": own for folder, own in split_panel(sweep).items()} or {name: sweep}
    others = {
        other: cohort
        for other, cohort in cohorts.items()
        if other != development and name in _listed(cohort.scope.values.get("tasks", name))
    }
    tasks = {}
    for title, own in sweeps.items():
        external = {other: _external(other, cohort, own, scope, shared) for other, cohort in others.items()}
        tasks[title] = StudyTask(scope, own, external, name if sweep.panel else None)
    return tasks


def _external(
    name: str, cohort: StudyCohort, sweep: SweepConfig, task: Scope, shared: Scope
) -> tuple[PredictConfig, list[str]]:
    """Say how an external cohort is predicted, and name its subgroups."""
    layers = shared.values, task.values, cohort.scope.values
    labelling = [{key: value for key, value in layer.items() if key in _LABELLING} for layer in layers]
    for layer in labelling:
        if isinstance(layer.get("target"), list):
            layer["target"] = sweep.target
    places = {
        "slides": cohort.store,
        "model": storage.join(sweep.out, "model"),
        "out": storage.join(sweep.out, "external", name),
    }
    with located(cohort.scope, task, shared):
        if _config(ExternalOptions, cohort.scope.values).ids_coincide:
            places["cohort"] = name
        return _config(PredictConfig, *labelling, places), _listed(cohort.scope.values.get("by", sweep.by))


def _pretrain(scope: Scope, shared: Scope, home: Scope, encoders: list[str]) -> PretrainConfig:
    scope.require("steps")
    named = _listed(scope.values.get("encoder", encoders))
    if len(named) != 1:
        raise scope.error("name the one `encoder` to adapt.", "encoder")
    values = shared.values | ({} if "slides" in scope.values else home.values)
    inherited = {key: value for key, value in values.items() if key in _INHERITED}
    places = {"out": storage.join(shared.values["out"], "pretrain"), "encoder": named[0]}
    with located(scope, shared):
        return _config(PretrainConfig, inherited, scope.values, places)
