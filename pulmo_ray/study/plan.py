"""Hold a study against its slides, tables and weights, before any work."""

from dataclasses import dataclass
from itertools import chain

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.cohort.cohort import Cohort, build_cohort, read_samples
from pulmo_ray.cohort.covariates import read_covariates
from pulmo_ray.cohort.exposure import slides_by_patient, slides_of
from pulmo_ray.cohort.overlap import Contents, Overlap, Roster, contents_of, find_overlap
from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.crossval.grid import points_of, released_weights
from pulmo_ray.encoders.resolve import Encoder, resolve_by_name
from pulmo_ray.mil.registry import AGGREGATORS
from pulmo_ray.slides.preview import edited_masks
from pulmo_ray.slides.sources import Source, find_slides, require_distinct, with_masks
from pulmo_ray.study.pretraining import chosen_slides
from pulmo_ray.study.study import Study, StudyTask
from pulmo_ray.study.study_file import located


@dataclass(frozen=True)
class StudyPlan:
    """`sources` and `tested` slide ids are by cohort, `cohorts` by task, and `encoders` by the name that was typed.

    `base` is the encoder to pretrain. `used` has the ids of the labelled slides, by task and cohort.
    """

    sources: dict[str, list[Source]]
    encoders: dict[str, Encoder]
    cohorts: dict[str, Cohort]
    tested: dict[str, set[str]]
    pretraining: list[Source]
    base: Encoder | None
    used: dict[tuple[str, str], set[str]]
    # By cohort, on the files that were passed over.
    notes: dict[str, list[str]]

    def slide_ids(self, cohort: str) -> set[str]:
        return {source.slide_id for source in self.sources[cohort]}

    def pinned(self, name: str, task: StudyTask) -> Cohort | None:
        """The split whose patients pretraining left out: a slide that has failed since must not move any."""
        return self.cohorts[name] if self.base and not task.sweep.transductive else None

    def encoders_of(self, task: StudyTask) -> list[str]:
        return list(dict.fromkeys(self.encoders[name].spec.name for name in task.sweep.encoder))


def weights_for(given: str | None, encoders: list[Encoder]) -> str | None:
    """A study has one folder of weights, which need not hold any for these encoders."""
    return given if given and any(file.is_relative_to(given) for e in encoders for file in e.files) else None


def plan_study(study: Study) -> StudyPlan:
    sources, notes, cohorts, home = {}, {}, {}, study.cohorts[study.development]
    for name, cohort in study.cohorts.items():
        with located(cohort.scope, study.shared):
            edited = edited_masks(storage.join(cohort.check.out, "masks"))
            listed, notes[name] = find_slides(cohort.check)
            sources[name] = with_masks(listed, edited)
            require_distinct(sources[name], cohort.check.slides)
    # Until the slides are read, each one's path stands for its content.
    ids = {name: {source.slide_id: [source.url] for source in own} for name, own in sources.items()}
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

    for name, task in study.tasks.items():
        with located(task.scope, home.scope, study.shared):
            cohorts[name] = found = _development(task, ids[study.development])
        used[name, study.development] = set(found.samples["slides"].explode())
        roles = found.splits.loc[found.splits["role"] == "test", "sample"].unique()
        if study.pretrain and not task.sweep.transductive:
            note_tested(study.development, found.samples.loc[roles], task.sweep)
        for other, (options, by) in task.external.items():
            with located(study.cohorts[other].scope, task.scope, study.shared):
                samples = _external(options, by, ids[other], found, ids[study.development])
            used[name, other] = set(samples["slides"].explode())
            if study.pretrain and not task.sweep.transductive:
                note_tested(other, samples, options)

    barred = {ids[cohort][slide][0] for cohort, slides in tested.items() for slide in slides}
    kept = [source for source in spare if source.url not in barred and source.slide_id not in named]
    if study.pretrain_scope and not kept:
        raise study.pretrain_scope.error(
            "every slide is of a patient who is tested, so none is left to pretrain on. Give `pretrain` other "
            "`slides`, test on a `holdout`, or set `transductive: true`."
        )
    encoders, base, given = _encoders(study), _base(study), home.extract.weights
    needs_weights = any(AGGREGATORS[p.aggregator].weights for t in study.tasks.values() for p in points_of(t.sweep))
    if given and not needs_weights and not weights_for(given, [*encoders.values(), *filter(None, [base])]):
        raise study.shared.error(f"{given} holds no weights for this study's models.", "weights")
    return StudyPlan(sources, encoders, cohorts, tested, kept, base, used, notes)


def _development(task: StudyTask, urls: Contents) -> Cohort:
    config = task.sweep
    cohort = build_cohort(config, urls)
    read_covariates(cohort, config.covariates, config)
    for column in config.by:
        cohort.table.require(column)
    for point in points_of(config):
        released_weights(point.aggregator, config.weights)
    return cohort


def _external(options: PredictConfig, by: list[str], urls: Contents, home: Cohort, trained: Contents) -> pd.DataFrame:
    try:
        table, samples, _ = read_samples(options, urls, is_external=True)
    except InputError as error:
        raise InputError(f"{error} To score this cohort on some tasks only, list its `tasks`.") from None
    home.task.adopt(samples, f"{options.labels} has a label that the development cohort lacks")
    for column in by:
        table.require(column, remedy="Give this cohort its own `by`.")
    roster = Roster.of(home.samples["patient_id"], chain(*contents_of(home.samples, trained).values()))
    require_external(find_overlap(roster, samples["patient_id"], contents_of(samples, urls)), options)
    return samples


def require_external(overlap: Overlap, options: PredictConfig) -> None:
    if shared := overlap.describe(ids_coincide=options.cohort is not None):
        remedy = "Leave them out with `where`."
        if not overlap.is_certain:
            remedy += " If they are other people whose ids merely coincide, give this cohort `ids_coincide: true`."
        raise InputError(f"this cohort is not external: the development cohort also has {shared}. {remedy}")


def _encoders(study: Study) -> dict[str, Encoder]:
    home = study.cohorts[study.development].extract
    names = [name for task in study.tasks.values() for name in task.sweep.encoder]
    with located(study.shared, *(task.scope for task in study.tasks.values())):
        found = resolve_by_name(names, home.weights, must_use=False)
    for task in study.tasks.values():
        for point in points_of(task.sweep):
            spec = AGGREGATORS[point.aggregator]
            if (needs := spec.encoder) and not any(spec.takes(found[name].spec.name) for name in task.sweep.encoder):
                raise task.scope.error(f"{point.aggregator} needs the encoder {needs[0]}.", "aggregator")
    return found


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
