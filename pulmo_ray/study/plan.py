"""Hold a study against its slides, tables and weights, before any work."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.cohort.cohort import Cohort, build_cohort, read_samples
from pulmo_ray.cohort.covariates import read_covariates
from pulmo_ray.cohort.exposure import slides_by_patient, slides_of
from pulmo_ray.cohort.overlap import Contents, Overlap, Roster, contents_of, find_overlap
from pulmo_ray.cohort.panel import shared_roles
from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.config.train import SweepConfig
from pulmo_ray.crossval.grid import points_of, released_weights
from pulmo_ray.encoders.resolve import Encoder, resolve_by_name
from pulmo_ray.features.bags import slide_contents, usable_shards
from pulmo_ray.features.store import Store
from pulmo_ray.inference.stores import select_shards
from pulmo_ray.mil.registry import aggregator_spec
from pulmo_ray.slides.preview import edited_masks
from pulmo_ray.slides.sources import Source, find_slides, require_distinct, with_masks
from pulmo_ray.study.pretraining import chosen_slides
from pulmo_ray.study.study import Study, StudyTask
from pulmo_ray.study.study_file import located


@dataclass(frozen=True)
class StudyPlan:
    """What a study will work on.

    `sources` and `tested` slide ids are by cohort, `cohorts` by task, and `encoders` by the name that was typed.

    `ids` are each cohort's slide ids, and `stored` names each task's encoders as a store has them.
    `base` is the encoder to pretrain. `used` has the ids of the labelled slides, by task and cohort.
    """

    sources: dict[str, list[Source]]
    ids: dict[str, set[str]]
    encoders: dict[str, Encoder]
    stored: dict[str, list[str]]
    cohorts: dict[str, Cohort]
    tested: dict[str, set[str]]
    pretraining: list[Source]
    base: Encoder | None
    used: dict[tuple[str, str], set[str]]
    # By cohort, on the files that were passed over.
    notes: dict[str, list[str]]

    def pinned(self, name: str, task: StudyTask) -> pd.DataFrame | None:
        """Return the roles that a panel shares, or that pretraining relied on. A failed slide must not move them."""
        is_relied_on = self.base and not task.sweep.transductive
        return self.cohorts[name].roles if is_relied_on or (task.panel and not task.sweep.splits) else None


def weights_for(given: str | None, encoders: list[Encoder]) -> str | None:
    """A study has one folder of weights, which need not hold any for these encoders."""
    return given if given and any(file.is_relative_to(given) for e in encoders for file in e.files) else None


def plan_study(study: Study) -> StudyPlan:
    sources, notes, cohorts, home = {}, {}, {}, study.cohorts[study.development]
    ids: dict[str, Contents] = {}
    for name, cohort in study.cohorts.items():
        with located(cohort.scope, study.shared):
            if cohort.slides is None:
                ids[name] = _stored_contents(cohort.store)
                continue
            edited = edited_masks(storage.join(cohort.slides.check.out, "masks"))
            listed, notes[name] = find_slides(cohort.slides.check)
            sources[name] = with_masks(listed, edited)
            require_distinct(sources[name], cohort.slides.check.slides)
            # Until the slides are read, each one's path stands for its content.
            ids[name] = {source.slide_id: [source.url] for source in sources[name]}
    tested: dict[str, set[str]] = {name: set() for name in study.cohorts}
    used: dict[tuple[str, str], set[str]] = {}
    named: set[str] = set()  # Slides of tested patients in any folder, by id.
    with located(study.pretrain_scope or study.shared):
        spare = chosen_slides(study.pretrain)[0] if study.pretrain else []

    def note_tested(cohort: str, samples: pd.DataFrame, config: CohortOptions) -> None:
        owned = slides_by_patient(config, config.labels, config.slide_table)
        own = slides_of(samples["patient_id"], owned, ids[cohort]) | {s for bag in samples["slides"] for s in bag}
        tested[cohort] |= own
        named.update(slides_of(samples["patient_id"], owned, (source.slide_id for source in spare)))

    shared = {}
    for panel, names in study.panels.items():
        with located(study.tasks[names[0]].scope, home.scope, study.shared):
            shared[panel] = shared_roles([study.tasks[name].sweep for name in names], ids[study.development])
    for name, task in study.tasks.items():
        with located(task.scope, home.scope, study.shared):
            cohorts[name] = found = _development(task, ids[study.development], shared.get(task.panel or ""))
        used[name, study.development] = set(found.samples["slides"].explode())
        roles = found.splits.loc[found.splits["role"] == "test", "sample"].unique()
        if study.pretrain and not task.sweep.transductive:
            note_tested(study.development, found.samples.loc[roles], task.sweep)
        for other, (options, by) in task.external.items():
            with located(study.cohorts[other].scope, task.scope, study.shared):
                samples = _external(options, by, ids[other], found, ids[study.development], task.sweep)
            used[name, other] = set(samples["slides"].explode())
            if study.pretrain and not task.sweep.transductive:
                note_tested(other, samples, options)

    barred = {url for cohort, slides in tested.items() for slide in slides for url in ids[cohort][slide]}
    kept = [source for source in spare if source.url not in barred and source.slide_id not in named]
    if study.pretrain_scope and not kept:
        raise study.pretrain_scope.error(
            "every slide is of a patient who is tested, so none is left to pretrain on. Give `pretrain` other "
            "`slides`, test on a `holdout`, or set `transductive: true`."
        )
    (encoders, stored), base, given = _encoders(study), _base(study), study.shared.values.get("weights")
    needs_weights = any(aggregator_spec(p.aggregator).weights for t in study.tasks.values() for p in points_of(t.sweep))
    if given and not needs_weights and not weights_for(given, [*encoders.values(), *filter(None, [base])]):
        raise study.shared.error(f"{given} holds no weights for this study's models.", "weights")
    slide_ids = {name: set(own) for name, own in ids.items()}
    return StudyPlan(sources, slide_ids, encoders, stored, cohorts, tested, kept, base, used, notes)


def _stored_contents(store: str) -> Contents:
    contents: dict[str, set[str]] = defaultdict(set)
    for encoder, files in select_shards(store, []).items():
        for slide, hashes in slide_contents(files, usable_shards(Store(store), encoder, files)[0]).items():
            contents[slide] |= hashes
    return dict(contents)


def _development(task: StudyTask, urls: Contents, roles: pd.DataFrame | None) -> Cohort:
    config = task.sweep
    cohort = build_cohort(config, urls, roles)
    read_covariates(cohort, config.covariates, config)
    for column in config.by:
        cohort.table.require(column)
    for point in points_of(config):
        released_weights(point.aggregator, config.weights)
    return cohort


def _external(
    options: PredictConfig, by: list[str], urls: Contents, home: Cohort, trained: Contents, sweep: SweepConfig
) -> pd.DataFrame:
    try:
        table, samples, _ = read_samples(options, urls, is_external=True)
    except InputError as error:
        raise InputError(f"{error} To score this cohort on some tasks only, list its `tasks`.") from None
    home.task.adopt(samples, f"{options.labels} has a label that the development cohort lacks")
    for column in by:
        table.require(column, remedy="Give this cohort its own `by`.")
    for column in sweep.covariates if sweep.fuse else ():
        table.require(column, remedy="The model adds it to the images.")
    roster = Roster.of(home.samples["patient_id"], chain(*contents_of(home.samples, trained).values()))
    require_external(find_overlap(roster, samples["patient_id"], contents_of(samples, urls)), options)
    return samples


def require_external(overlap: Overlap, options: PredictConfig) -> None:
    if shared := overlap.describe(ids_coincide=options.cohort is not None):
        remedy = "Leave them out with `where`."
        if not overlap.is_certain:
            remedy += " If they are other people whose ids merely coincide, give this cohort `ids_coincide: true`."
        raise InputError(f"this cohort is not external: the development cohort also has {shared}. {remedy}")


def _encoders(study: Study) -> tuple[dict[str, Encoder], dict[str, list[str]]]:
    """Find the encoders that slides need, by the name that was typed, and each task's as a store names them."""
    home, names = study.cohorts[study.development], {name: task.sweep.encoder for name, task in study.tasks.items()}
    with located(study.shared, *(task.scope for task in study.tasks.values())):
        stored = {} if home.slides else {name: list(select_shards(home.store, own)) for name, own in names.items()}
        needed = [
            encoder
            for name, task in study.tasks.items()
            if home.slides or task.external.keys() & study.with_slides.keys()
            for encoder in names[name] or stored.get(name, [])
        ]
        found = resolve_by_name(needed, study.shared.values.get("weights"), must_use=False) if needed else {}
    stored = stored or {name: list(dict.fromkeys(found[e].spec.name for e in own)) for name, own in names.items()}
    for name, task in study.tasks.items():
        for point in points_of(task.sweep):
            spec = aggregator_spec(point.aggregator)
            if (needs := spec.encoder) and not any(map(spec.takes, stored[name])):
                raise task.scope.error(f"{point.aggregator} needs the encoder {needs[0]}.", "aggregator")
    return found, stored


def _base(study: Study) -> Encoder | None:
    if not (config := study.pretrain) or not study.pretrain_scope:
        return None
    from pulmo_ray.dino.student import require_vit

    with located(study.pretrain_scope):
        base = resolve_by_name([config.encoder], config.weights, "weights" in study.pretrain_scope.values)[
            config.encoder
        ]
        require_vit(base.spec)
    return base
