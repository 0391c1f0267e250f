"""Several targets of one table: a folder for each, and folds that they all share."""

import re
from typing import TypeVar

import pandas as pd

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.same_patient import patient_groups
from pulmo_ray.cohort.cohort import read_samples, sites_to_hold_out
from pulmo_ray.cohort.overlap import Contents
from pulmo_ray.cohort.splits import IS_JOINT, make_splits, patient_roles
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.tasks.registry import kind_of_options

MAX_TARGETS = 500
# What a panel's folder, or that of its predictions, has besides its targets.
_TAKEN = ("model", "figures", "stores", "heatmaps", "external")
Config = TypeVar("Config", bound=TaskOptions)


def split_panel(config: Config) -> dict[str, Config]:
    """Make each target's own config, by the name of its subfolder."""
    if len(config.panel) > MAX_TARGETS:
        raise InputError(f"There are {len(config.panel):,} targets; the limit is {MAX_TARGETS}.")
    configs: dict[str, Config] = {}
    for number, target in enumerate(config.panel, 1):
        name = re.sub(r"[^\w %()+,=-]+", "_", target).strip()[:50] or "target"
        while name.casefold() in (*_TAKEN, *map(str.casefold, configs)):
            name += f"-{number}"
        configs[name] = config.model_copy(update={"target": target, "panel": [], "out": storage.join(config.out, name)})
    return configs


def shared_roles(configs: list[Config], contents: Contents) -> pd.DataFrame | None:
    """Split the patients who have any of the targets. Return None if the user has given the split.

    The target with the rarest outcome is stratified first, and each of the others within those before it.
    """
    if configs[0].splits:
        return None
    strata, sites = [], []
    for config in configs:
        table, samples, matched = read_samples(config, contents, config.holdout_by)
        kind = kind_of_options(config)
        assert kind
        strata.append(kind.strata(samples).groupby(samples["patient_id"]).max())
        sites.append(sites_to_hold_out(table, matched, config))
    strata.sort(key=lambda own: own.value_counts().min())
    joint = pd.concat(strata, axis=1, sort=True).fillna("").agg("\t".join, axis=1)
    patients = joint.rename("stratum").rename_axis("patient_id").reset_index()
    groups = patients["patient_id"].groupby(patient_groups(patients["patient_id"])).transform("min")
    patients = patients.assign(sample_id=patients["patient_id"], group=groups, **{IS_JOINT: True})
    site = pd.concat(sites).groupby(level=0).first() if configs[0].holdout_by else None
    return patient_roles(patients, make_splits(patients, configs[0], site))
