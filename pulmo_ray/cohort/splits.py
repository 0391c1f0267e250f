"""Folds by patient. A split is a table of `sample` (a row of the samples), `fold` and `role`."""

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.same_patient import describe_groups
from pulmo_ray.config.cohort import HOLDOUT_VALIDATION, VALIDATION_SHARE, SplitOptions
from pulmo_ray.tasks.registry import AnyTask

ROLES = ("train", "val", "test")
# The column that marks samples whose strata are those of several targets together.
IS_JOINT = "is_joint"
SPELL_APART = "If they are one person, spell them alike; if they are two, give them ids that clearly differ."


def _strata(samples: pd.DataFrame) -> pd.Series:
    """Give each patient the rarest of their samples' strata."""
    outcome = samples["stratum"]
    rarity = samples["group"].groupby(outcome).transform("nunique")
    ranked = pd.DataFrame({"patient": samples["group"], "rarity": rarity, "outcome": outcome})
    return ranked.sort_values(["patient", "rarity", "outcome"]).groupby("patient")["outcome"].first()


def _shuffled(samples: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    strata = _strata(samples)
    return strata.iloc[rng.permutation(len(strata))].sort_values(kind="stable")


def _carve(samples: pd.DataFrame, share: float, rng: np.random.Generator) -> pd.Series:
    """Which samples are of a `share` of each stratum's patients: at least one of them, but never all.

    A panel has too many strata for that. Its patients are taken at even steps, in the order of their strata.
    """
    strata = _shuffled(samples, rng)
    if IS_JOINT in samples:
        steps = np.diff((share * np.arange(len(strata) + 1) + rng.random()).astype(int))
        return samples["group"].map(pd.Series(steps > 0, strata.index))
    size = strata.groupby(strata).transform("size")
    chosen = strata.groupby(strata).cumcount() < np.minimum(np.maximum((share * size).round(), 1), size - 1)
    return samples["group"].map(chosen)


def with_validation(
    samples: pd.DataFrame, roles: pd.Series, fold: int, seed: int, share: float = VALIDATION_SHARE
) -> pd.DataFrame:
    """One fold's rows from `roles` by sample. Without validation rows, they are carved from training."""
    roles = roles.sort_index()
    if not (roles == "val").any():
        carved = _carve(samples.loc[roles.index[roles == "train"]], share, np.random.default_rng([seed, 1, fold]))
        roles[carved.index[carved]] = "val"
    return pd.DataFrame({"sample": roles.index, "fold": fold, "role": roles.to_numpy()})


def make_splits(samples: pd.DataFrame, options: SplitOptions, sites: pd.Series | None = None) -> pd.DataFrame:
    rng, share = np.random.default_rng([options.seed, 0]), VALIDATION_SHARE
    if options.holdout:
        tests, share = [_carve(samples, options.holdout, rng)], HOLDOUT_VALIDATION / (1 - options.holdout)
    elif sites is not None:
        tests = _by_site(samples, sites, options)
    else:
        patients = _shuffled(samples, rng).index
        if len(patients) < options.folds:
            raise InputError(f"{pluralize(len(patients), 'patient')} cannot fill {options.folds} folds. Lower --folds.")
        dealt = samples["group"].map(pd.Series(np.arange(len(patients)) % options.folds, patients))
        tests = [dealt == fold for fold in range(options.folds)]
    roles = [test.map({True: "test", False: "train"}) for test in tests]
    return pd.concat(
        [with_validation(samples, r, fold, options.seed, share) for fold, r in enumerate(roles)], ignore_index=True
    )


def _by_site(samples: pd.DataFrame, sites: pd.Series, options: SplitOptions) -> list[pd.Series]:
    """Deal whole sites into folds. `sites` is by patient. The largest go first, each to the smallest fold so far."""
    spanning = samples["patient_id"].map(sites).groupby(samples["group"]).transform("nunique") > 1
    if spanning.any():
        raise InputError(
            f"--holdout-by {options.holdout_by}: these ids differ in it, and may be of one patient: "
            f"{format_list(describe_groups(samples['patient_id'][spanning]), 3)}. {SPELL_APART}"
        )
    sizes = sites.sort_values().value_counts()
    if len(sizes) < 2:
        raise InputError(f"--holdout-by {options.holdout_by}: every patient has the same value.")
    loads, fold_of = np.zeros(min(options.folds, len(sizes))), {}
    for site, size in sizes.items():
        fold_of[site] = int(loads.argmin())
        loads[fold_of[site]] += size
    dealt = samples["patient_id"].map(sites).map(fold_of)
    return [dealt == fold for fold in range(len(loads))]


def require_trainable(task: AnyTask, samples: pd.DataFrame, splits: pd.DataFrame) -> None:
    for fold, rows in splits.groupby("fold"):
        train = samples.loc[rows.loc[rows["role"] == "train", "sample"]]
        task.require_trainable(samples, train, fold)
        if empty := set(ROLES) - set(rows["role"]):
            raise InputError(
                f"Fold {fold} has no {min(empty)} rows: {samples['patient_id'].nunique()} patients are too few."
            )


def split_table(samples: pd.DataFrame, splits: pd.DataFrame) -> pd.DataFrame:
    """The rows of splits.csv."""
    return splits.join(samples[["sample_id", "patient_id"]], on="sample")[["sample_id", "patient_id", "fold", "role"]]


def patient_roles(samples: pd.DataFrame, splits: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each `patient_id`'s `role` in each `fold`."""
    return split_table(samples, splits).drop(columns="sample_id").drop_duplicates(ignore_index=True)
