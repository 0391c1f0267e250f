"""A study as the configs of its stages. Nothing here looks beyond the file."""

from dataclasses import dataclass
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.errors import suggest
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.config.cohort import LabelOptions, SplitOptions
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
_TASK = SweepConfig.model_fields.keys() - {"store", "labels", "out", "cohort", "address"}
_COHORT = {"slides", "labels", "mpp", "masks", "mask_origin", "tasks", "by", "ids_coincide", *LabelOptions.model_fields}
_SHARED = _TASK | EncodeOptions.model_fields.keys() - {"slides", "masks"} | {"out", "workers", "note"}
_PRETRAIN = PretrainConfig.model_fields.keys() - {"out", "address"}
# Of the shared keys, pretraining takes these. Its batch and learning rate are not those of the slide-level models.
_INHERITED = {*EncodeOptions.model_fields, "seed", "workers", "slide_col", "patient_col"}
_LABELLING = {*LabelOptions.model_fields, "labels", "transductive", "device", "address", "cache_gb"}
_COMPATIBLE = {"folds", "holdout_by"}
_OUTCOME = ("target", "classes", "time", "event", "censored", "last_contact")
_DESIGNS = SplitOptions.model_fields.keys() - {"seed"}


@dataclass(frozen=True)
class StudyCohort:
    """`extract` has the encoders of every task."""

    scope: Scope
    check: CheckConfig
    extract: ExtractConfig


@dataclass(frozen=True)
class StudyTask:
    """`external` has, by cohort, how to predict it and its subgroups."""

    scope: Scope
    sweep: SweepConfig
    external: dict[str, tuple[PredictConfig, list[str]]]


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
    if not pretraining and not all(encoders.values()):
        raise shared.error("'encoders' is missing here.")
    every = list(dict.fromkeys(encoder for own in encoders.values() for encoder in own))
    cohorts = {name: _cohort(name, scope, shared, every or ["none"], task_scopes) for name, scope in scopes.items()}
    tasks = {name: _task(name, scope, shared, development, cohorts) for name, scope in task_scopes.items()}
    pretrain = _pretrain(pretraining, shared, scopes[development], every) if pretraining else None
    return Study(shared.values["out"], shared, development, cohorts, tasks, pretrain, pretraining)


def _cohort(name: str, scope: Scope, shared: Scope, encoders: list[str], tasks: dict[str, Scope]) -> StudyCohort:
    scope.require("slides", "labels")
    for task in set(_listed(scope.values.get("tasks"))) - tasks.keys():
        raise scope.error(f"there is no task '{task}'. {suggest(task, tasks)}", "tasks")
    if len(_listed(scope.values.get("tasks", list(tasks)))) > 1:
        for key in (key for key in _OUTCOME if key in scope.values):
            raise scope.error(
                f"'{key}' would hold for several tasks. List this cohort once for each, with its `tasks`.", key
            )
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
    return StudyCohort(scope, check, extract)


def _task(name: str, scope: Scope, shared: Scope, development: str, cohorts: dict[str, StudyCohort]) -> StudyTask:
    """A cohort's own keys say what its table calls things, and so override the task's."""
    out, home, external = storage.join(shared.values["out"], "tasks", name), cohorts[development], {}
    with located(scope, home.scope, shared):
        places = {"store": home.extract.out, "out": out, "cohort": development}
        inherited = {key: value for key, value in shared.values.items() if key != "workers"}
        sweep = _config(SweepConfig, inherited, scope.values, home.scope.values, places)
        points_of(sweep)
    for other, cohort in cohorts.items():
        if other != development and name in _listed(cohort.scope.values.get("tasks", name)):
            layers = shared.values, scope.values, cohort.scope.values
            labelling = [{k: v for k, v in layer.items() if k in _LABELLING} for layer in layers]
            places = {
                "slides": cohort.extract.out,
                "model": storage.join(out, "model"),
                "out": storage.join(out, "external", other),
            }
            with located(cohort.scope, scope, shared):
                if _config(ExternalOptions, cohort.scope.values).ids_coincide:
                    places["cohort"] = other
                external[other] = (
                    _config(PredictConfig, *labelling, places),
                    _listed(cohort.scope.values.get("by", sweep.by)),
                )
    return StudyTask(scope, sweep, external)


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
