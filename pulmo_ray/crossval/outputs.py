"""From each fold's outputs to decision rules, and to out-of-fold predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pulmo_ray.base.records import DecisionRule
from pulmo_ray.crossval.plan import FOCUS_MM, HELD_OUT, CrossValidationData
from pulmo_ray.stats.decisions import ensemble_rule
from pulmo_ray.stats.predictions import Predictions, concatenate

# One fold's probabilities or risks, by role.
Outputs = Mapping[str, np.ndarray]


def held_out_role(outputs: Outputs) -> str:
    """Name the rows, other than the test's, whose outputs came from a fit that did not train on them."""
    return HELD_OUT if HELD_OUT in outputs else "val"


def _scored(data: CrossValidationData, fold: int, role: str, outputs: Outputs) -> Predictions:
    rows = data.rows(fold, role)
    found = data.task.with_outputs(replace(data.truth.rows(rows), fold=np.full(len(rows), fold)), outputs[role])
    return data.task.with_foci(found, outputs[FOCUS_MM]) if role == "test" and FOCUS_MM in outputs else found


def _fold_rules(data: CrossValidationData, outputs: Sequence[Outputs]) -> list[DecisionRule]:
    rules = []
    for fold, own in enumerate(outputs):
        role = held_out_role(own)
        held_out = _scored(data, fold, role, own)
        rule = data.task.fit_rule(held_out, own.get("train") if role == "val" else None)
        rules.append(data.task.with_horizon(rule, held_out, data.horizon) if data.horizon else rule)
    return rules


def out_of_fold(data: CrossValidationData, outputs: Sequence[Outputs]) -> Predictions:
    """Gather the test rows, each with its own fold's outputs and calls.

    A patient who is tested in several folds keeps the first.
    """
    rules = _fold_rules(data, outputs)
    found = concatenate(
        [data.task.decide(_scored(data, fold, "test", own), rules[fold]) for fold, own in enumerate(outputs)]
    )
    found = found.rows(found.fold == pd.Series(found.fold).groupby(found.cluster).transform("min").to_numpy())
    return found.rows(np.argsort(found.sample, kind="stable"))


def decision_rules(
    data: CrossValidationData, outputs: Sequence[Outputs], ppv: float | None
) -> tuple[DecisionRule, list[DecisionRule]]:
    """Fit the ensemble's rule, and each fold's."""
    rules = _fold_rules(data, outputs)
    whole = ensemble_rule(rules)
    if not ppv:
        return whole, rules

    with_triage = partial(data.task.with_triage, ppv=ppv)
    validation = [_scored(data, fold, "val", own) for fold, own in enumerate(outputs)]
    return with_triage(whole, concatenate(validation)), list(map(with_triage, rules, validation))
