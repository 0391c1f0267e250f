"""The time until an event, such as death, which for some patients is censored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import optimize, special

from pulmo_ray.base.errors import InputError, pluralize
from pulmo_ray.base.records import DecisionRule
from pulmo_ray.base.spelling import codes_of
from pulmo_ray.base.tables import Table, stated_codes
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.stats.calibration import Estimate, undefined
from pulmo_ray.stats.horizon import TimeAuc, horizon_calibration, observed_expected
from pulmo_ray.stats.metrics import WHY_UNDEFINED, Concordance, Statistic
from pulmo_ray.stats.predictions import OVERALL, RISK_GROUPS, Survival
from pulmo_ray.stats.resampling import Resampler, estimate, fold_allowance
from pulmo_ray.stats.scores import ALL, stack_groups
from pulmo_ray.stats.survival import follow_up, hazard_ratios, kaplan_meier, risk_groups, risk_groups_text
from pulmo_ray.tasks.follow_up import read_survival
from pulmo_ray.tasks.task import (
    FEW_EVENTS,
    FEW_EVENTS_TEXT,
    OWN_CALLS,
    Objective,
    RowIds,
    Tables,
    Task,
    count_patients,
    row_ids,
)

if TYPE_CHECKING:
    from torch import Tensor

BINS = 4


@dataclass(frozen=True)
class TimeToEvent(Task[Survival]):
    """Logits are the hazards of four spans of time. The output is a risk [N]: minus the sum of the survival curve."""

    kind = family = "survival"
    record = Survival
    option = "time"
    columns = ("time", "event")
    is_of_the_patient = True
    scored_roles = ("val", "test", "train")
    metrics = main_metrics = ("c_index",)
    headline = rank_metric = "c_index"
    figures = ("kaplan_meier", "horizon")
    loss_name = "a likelihood of four time bins"

    # Labels

    @classmethod
    def read_outcomes(cls, table: Table, options: LabelOptions, notes: list[str], is_external: bool) -> pd.DataFrame:
        return read_survival(table, options, notes)

    @classmethod
    def of_samples(cls, samples: pd.DataFrame, config: TaskOptions) -> Self:
        if config.horizon and config.horizon >= (longest := samples["time"].max()):
            raise InputError(
                f"--horizon {config.horizon:g}: no one is followed beyond {longest:g}. Give it in the table's unit."
            )
        return super().of_samples(samples, config)

    @classmethod
    def strata(cls, samples: pd.DataFrame) -> pd.Series:
        return samples["event"].map({0: "censored", 1: "event"})

    def require_trainable(self, samples: pd.DataFrame, train: pd.DataFrame, fold: int) -> None:
        if not train["event"].any():
            raise InputError(f"Fold {fold} has no event among its training patients. Check --event or --censored.")

    def describe(self, samples: pd.DataFrame, options: LabelOptions) -> list[str]:
        patients, events = pluralize(samples["patient_id"].nunique(), "patient"), int(samples["event"].sum())
        censored = len(samples) - events
        return [f"Survival, from {options.time}: {patients}, {events:,} with an event and {censored:,} censored."]

    def truth(self, samples: pd.DataFrame) -> Survival:
        zeros = np.zeros(len(samples))
        time, event = (np.asarray(samples.get(column, zeros), float) for column in self.columns)
        return Survival(*row_ids(samples), time, event == 1, zeros)

    # Model

    @property
    def logits(self) -> int:
        return BINS

    def objective(self, truth: Survival, train: np.ndarray, balanced: bool) -> Objective:
        """The discrete-time likelihood, in bins that are cut at the quartiles of the times of events."""
        from torch.nn.functional import logsigmoid

        edges = np.quantile(truth.time[train][truth.event[train]], np.arange(1, BINS) / BINS)
        last = np.searchsorted(edges, truth.time, side="right")[:, None]
        had_event = (np.arange(BINS) == last) & truth.event[:, None]
        survived = (np.arange(BINS) <= last) & ~had_event

        def loss(logits: "Tensor", samples: np.ndarray) -> "Tensor":
            surviving = (logits.new_tensor(survived[samples]) * logsigmoid(-logits)).sum(dim=1)
            return -surviving - (logits.new_tensor(had_event[samples]) * logsigmoid(logits)).sum(dim=1)

        return Objective(loss, np.zeros(BINS))

    def read_out(self, logits: np.ndarray) -> np.ndarray:
        return -special.expit(-logits).cumprod(axis=1).sum(axis=1)

    def is_read_out(self, outputs: np.ndarray) -> bool:
        return outputs.ndim == 1 and bool(((outputs >= -BINS) & (outputs <= 0)).all())

    def with_outputs(self, truth: Survival, outputs: np.ndarray) -> Survival:
        return replace(truth, risk=outputs)

    def outputs_of(self, found: Survival) -> np.ndarray:
        return found.risk

    def likelihood(self, truth: Survival, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Cox's partial likelihood, with Breslow's ties."""
        score = scores[:, 0] - scores.max()
        moment = np.unique(truth.time, return_inverse=True)[1]
        at_risk = np.bincount(moment, np.exp(score))[::-1].cumsum()[::-1] + 1e-300
        hazard = (np.bincount(moment, truth.event) / at_risk).cumsum()[moment]
        return (np.log(at_risk[moment]) - score)[truth.event].sum(), (np.exp(score) * hazard - truth.event)[:, None]

    def linear_targets(self, truth: Survival) -> np.ndarray:
        """Martingale residuals: the event, less the events that the whole cohort would lead one to expect."""
        return -self.likelihood(truth, np.zeros((len(truth), 1)))[1]

    def as_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Find the one logit that, in every bin, would give each risk."""
        logits = np.linspace(-20, 20, 4001)
        return np.interp(outputs, self.as_outputs(logits[:, None]), logits)[:, None]

    # Decisions

    def fit_rule(self, validation: Survival, training_outputs: np.ndarray | None = None) -> DecisionRule:
        """High risk is above the median. That needs no outcomes, so the training rows can steady it."""
        risks = validation.risk if training_outputs is None else np.r_[validation.risk, training_outputs]
        return DecisionRule(thresholds={"risk": 0.0}, risk_offset=float(np.median(risks)))

    def with_horizon(self, rule: DecisionRule, held_out: Survival, horizon: float) -> DecisionRule:
        """Fit a Cox model of the risk alone, with Breslow's baseline. A prior keeps its slope finite on few events."""
        risk = held_out.risk - rule.risk_offset
        spread = max(risk.std(), 1e-12)

        def loss(per_sd: float) -> float:
            return self.likelihood(held_out, per_sd * risk[:, None] / spread)[0] + per_sd**2 / 8

        slope = optimize.minimize_scalar(loss, bounds=(0, 8), method="bounded").x / spread
        order = np.argsort(held_out.time)
        at_risk = np.exp(slope * risk[order])[::-1].cumsum()[::-1]
        times = held_out.time[held_out.event & (held_out.time <= horizon)]
        hazard = (1 / at_risk[np.searchsorted(held_out.time[order], times)]).sum() or 0.5 / at_risk[0]
        return rule.model_copy(
            update={"horizon": horizon, "log_hazard": float(np.log(hazard)), "risk_slope": float(slope)}
        )

    def decide(self, found: Survival, rule: DecisionRule) -> Survival:
        risk, threshold = found.risk - rule.risk_offset, rule.thresholds.get("risk")
        found = replace(found, risk=risk, call=None if threshold is None else risk > threshold)
        if rule.horizon is None:
            return found
        hazard = np.exp((rule.log_hazard + rule.risk_slope * risk).clip(-700, 700))
        return replace(found, horizon=rule.horizon, probability=-np.expm1(-hazard))

    @classmethod
    def thresholds_of_version_1(cls, thresholds: dict[str, float], folds: int) -> dict[str, float]:
        """Keep the threshold of a version 1 model only if it has one fold.

        Its median risk is over folds of unlike scales. It fits neither any one of them nor their mean.
        """
        return thresholds if folds == 1 else {}

    def rule_notes(self, rule: DecisionRule, model: str) -> list[str]:
        if rule.thresholds:
            return []
        return [
            f"{model} has no threshold that fits its risks, so its calls are empty. If it was trained by an earlier "
            "version, run the same `pulmo train` again, with its --aggregator: that gives it one."
        ]

    # Tables

    @classmethod
    def truth_columns(cls, table: Table) -> list[str] | None:
        return [table.require(column) for column in cls.columns] if table.find("risk") else None

    @classmethod
    def read_predictions(cls, table: Table, ids: RowIds, columns: list[str]) -> Survival:
        time, event = columns
        times = table.numbers(time)
        table.refuse(times < 0, time, "a time cannot be negative")
        codes = codes_of(table.cells[event], ("0", "1", "false", "true", "no", "yes"))
        table.refuse(codes < 0, event, "write 1 for an event, and 0 for censored")
        calls = stated_codes(table, "call", RISK_GROUPS)
        risk = table.numbers(table.require("risk"))
        found = Survival(*ids, times, codes % 2 == 1, risk, None if calls is None else calls == 1)
        if not (column := table.find("event_probability")):
            return found
        probability, horizons = table.numbers(column), table.numbers(stated := table.require("horizon"))
        table.refuse((probability < 0) | (probability > 1), column, "a probability lies between 0 and 1")
        table.refuse((horizons != horizons[0]) | (horizons <= 0), stated, "every row must give the same time, above 0")
        return replace(found, horizon=horizons[0], probability=probability)

    def prediction_table(self, found: Survival, rule: DecisionRule, has_triage: bool) -> pd.DataFrame:
        return found.frame().assign(call=None) if found.call is None else found.frame()

    def describe_row(self, row: Mapping[str, Any]) -> str:
        return f"{row['call']} ({row['risk']:+.3f})" if row["call"] else f"risk {row['risk']:.3f}"

    # Scores

    def statistic(self, found: Survival, metrics: Sequence[str] | None = None) -> Statistic:
        return Concordance(found)

    def support(self, found: Survival, metrics: Sequence[str]) -> np.ndarray:
        return np.array([count_patients(found, found.event)])

    def model_metrics(self, found: Survival, resampler: Resampler, allowance: float) -> list[Estimate]:
        rows = hazard_ratios(found, allowance)
        if found.horizon:
            auc = estimate(TimeAuc(found, found.horizon), found.cluster, resampler, allowance)
            row = Estimate("time_auc", OVERALL, auc.value[0], auc.low[0], auc.high[0], f"At time {found.horizon:g}")
            rows.append(undefined(row.metric, OVERALL, WHY_UNDEFINED[row.metric]) if np.isnan(row.value) else row)
        if found.probability is not None:
            rows.append(observed_expected(found, allowance))
        return rows

    def with_covariates(self, found: Survival, design: np.ndarray) -> Survival:
        return replace(found, covariates=design)

    # Report

    def cautions(self, found: Survival, overall: pd.DataFrame) -> Iterator[str]:
        if (events := count_patients(found, found.event)) < FEW_EVENTS:
            yield f"Only {pluralize(events, 'patient')} had an event. {FEW_EVENTS_TEXT}"

    def table_names(self, config: EvaluateConfig) -> list[str]:
        return ["survival", "kaplan_meier", "horizon"]

    def as_evaluated(self, found: Survival, config: EvaluateConfig, notes: list[str]) -> tuple[Survival, str]:
        self.require_options(config, config.predictions)
        if config.horizon and config.horizon != found.horizon:
            notes.append(
                f"The table has no event_probability for time {config.horizon:g}, so only observed shares are shown."
            )
            found = replace(found, horizon=config.horizon, probability=None)
        if found.call is not None:
            return found, OWN_CALLS
        return found, "The table has no calls, so high risk is above the median of these patients, within each fold."

    def tables(
        self, groups: dict[str, Survival], reference: Survival | None, resampler: Resampler, config: EvaluateConfig
    ) -> Tables:
        everyone = risk_groups(groups[ALL])
        patients = {name: everyone[everyone["patient_id"].isin(group.patient)] for name, group in groups.items()}
        allowance = fold_allowance(groups[ALL].folds)
        at_horizon = {"horizon": horizon_calibration(groups[ALL], allowance)} if groups[ALL].horizon else {}
        return at_horizon | {
            "survival": stack_groups({name: follow_up(rows, allowance) for name, rows in patients.items()}),
            "kaplan_meier": stack_groups({name: kaplan_meier(rows) for name, rows in patients.items()}),
        }

    def calls_text(self, found: Survival) -> str:
        return risk_groups_text(found)

    def methods_text(self) -> str:
        return "High risk was above the median risk of the patients that each fold's model was fitted on."

    def telling_cases(self, found: Survival, count: int) -> Iterator[tuple[int, str]]:
        order = np.argsort(-pd.Series(found.risk).groupby(found.fold).rank(pct=True).to_numpy(), kind="stable")
        for level, rows in [("High", order[:count]), ("Low", order[::-1][:count])]:
            for row in rows:
                yield row, f"{level} risk; {'event' if found.event[row] else 'censored'} at {found.time[row]:g}"
