"""The stages of a study that come before its tasks."""

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format, key_for, read_document, write_document
from pulmo_ray.base.format_1_keys import format_1_key
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.records import TISSUE_METHOD
from pulmo_ray.cohort.overlap import Roster, find_overlap
from pulmo_ray.config.pretrain import DinoOptions, PretrainConfig
from pulmo_ray.config.slides import CheckConfig, TilingOptions
from pulmo_ray.pipelines.check.driver import check
from pulmo_ray.pipelines.pretrain.driver import find_same_run, pretrain
from pulmo_ray.slides.sources import Source
from pulmo_ray.study.plan import StudyPlan, require_external, weights_for
from pulmo_ray.study.study import Study
from pulmo_ray.study.study_file import located

FORMAT = Format(2, checksum_since=2)
# The command under which an external cohort's folder has its manifest.
EXTERNAL = "run (external cohort)"
_FACTS = ["slide_id", "status", "scanner", "mpp", "ink", "tiles", "fingerprint"]


def _check_key(config: CheckConfig, sources: list[Source]) -> str:
    tiling = config.model_dump(include=set(TilingOptions.model_fields))
    return key_for(tiling=tiling, method=TISSUE_METHOD, slides=[(source.slide_id, source.stamp) for source in sources])


def earlier_check(config: CheckConfig, sources: list[Source]) -> pd.DataFrame | None:
    """The table of slides, if they were checked as they are now."""
    done = read_document(storage.join(config.out, "done.json"), FORMAT)
    if not done or done["key"] != _check_key(config, sources):
        return None
    return pd.DataFrame(done["slides"]).astype({"mpp": float, "ink": float})


def run_check(config: CheckConfig, sources: list[Source], notes: list[str]) -> pd.DataFrame:
    table = check(config, sources, notes).table[_FACTS]
    write_document(
        storage.join(config.out, "done.json"), FORMAT, key=_check_key(config, sources), slides=table.to_dict("list")
    )
    return table


def require_no_copies(study: Study, found: StudyPlan, checked: dict[str, pd.DataFrame]) -> None:
    """Now that contents are known, and before any training."""

    def contents(task: str, cohort: str) -> pd.Series:
        if cohort not in checked:  # Its features are held against the model when they are predicted.
            return pd.Series()
        table = checked[cohort].set_index("slide_id")
        return table.loc[sorted(found.used[task, cohort]), "fingerprint"].dropna()

    for name, task in study.tasks.items():
        roster = Roster.of([], contents(name, study.development))
        for cohort, (options, _) in task.external.items():
            theirs = {slide: [fingerprint] for slide, fingerprint in contents(name, cohort).items()}
            with located(study.cohorts[cohort].scope):
                require_external(find_overlap(roster, [], theirs), options)


def pretraining_of(
    study: Study, found: StudyPlan, checked: dict[str, pd.DataFrame], may_cut: bool = True
) -> PretrainConfig | None:
    """Make the options of a study's pretraining.

    Each choice of settings and slides has its own folder, and all share their tiles.
    """
    if (config := study.pretrain) is None or found.base is None:
        return None
    deciding = {*DinoOptions.model_fields, *TilingOptions.model_fields, "tiles_per_slide", "patches"}
    key = format_1_key(
        config.model_dump(include=deciding), found.base.digest, [(s.slide_id, s.stamp) for s in found.pretraining]
    )
    tiles = config.tiles or storage.join(config.out, "tiles")
    places = {"out": storage.join(config.out, key[:8], "adapted"), "tiles": tiles}
    own = config.model_copy(update=places | {"weights": weights_for(config.weights, [found.base])})
    # The folder's name is from the files' stamps, so a run on the same content may be under another.
    begun = [storage.parent(f.url) for f in storage.list_files(config.out) if f.url.endswith("/adapted/settings.json")]
    if own.out in begun:
        return own
    same = find_same_run(own, found.base, found.pretraining, _tested_contents(found, checked), begun, may_cut)
    return own.model_copy(update={"out": same or own.out})


def _tested_contents(found: StudyPlan, checked: dict[str, pd.DataFrame]) -> frozenset[str]:
    tested = (table.loc[table["slide_id"].isin(found.tested[name]), "fingerprint"] for name, table in checked.items())
    return frozenset(fingerprint for own in tested for fingerprint in own.dropna())


def run_pretraining(config: PretrainConfig, found: StudyPlan, checked: dict[str, pd.DataFrame]) -> Outcome:
    """A copy of a tested slide is left out too, whatever it is called."""
    return pretrain(config, found.pretraining, _tested_contents(found, checked))
