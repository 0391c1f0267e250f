"""A number, such as the percentage of tumour cells that express PD-L1."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.measurements import read_measurements
from pulmo_ray.base.tables import Table
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.stats.agreement import Agreement, Joined
from pulmo_ray.stats.metrics import Concordance, Statistic, point
from pulmo_ray.stats.predictions import Measured, Survival
from pulmo_ray.stats.resampling import Resampler, Z
from pulmo_ray.stats.scores import ALL
from pulmo_ray.tasks.class_labels import without_result
from pulmo_ray.tasks.classification import LABEL_COLUMNS
from pulmo_ray.tasks.task import Objective, RowIds, Tables, Task, row_ids

if TYPE_CHECKING:
    from torch import Tensor

PREDICTION_COLUMNS = ("prediction", "predicted", "pred", "y_pred")
_MOST_STRATA, _LEAST_STRATUM = 4, 10


@dataclass(frozen=True)
class Regression(Task[Measured]):
    """The output is the number itself [N], in the table's unit."""

    kind = "regression"
    record = Measured
    is_scaled = True
    metrics = ("spearman", "mae", "r2", "concordance", "c_index")
    main_metrics = metrics[:4]
    headline = rank_metric = "spearman"
    chance = 0.0
    figures = ("scatter", "bland_altman")
    loss_name = "the squared error"

    # Labels

    @classmethod
    def read_outcomes(cls, table: Table, options: LabelOptions, notes: list[str], is_external: bool) -> pd.DataFrame:
        cells = table.cells[column := table.require(options.target or "")]
        values, is_bound = read_measurements(table, column)
        notes += without_result(cells[values.isna()])
        if is_bound.any():
            rows, bounds = pluralize(is_bound.sum(), "row"), format_list(sorted(set(cells[is_bound])))
            notes.append(f"In {rows}, {column} is a bound, which is read as its number: {bounds}.")
        return values.to_frame("label")

    @classmethod
    def strata(cls, samples: pd.DataFrame) -> pd.Series:
        """Quartiles, or fewer parts for few samples."""
        parts = min(max(len(samples) // _LEAST_STRATUM, 1), _MOST_STRATA)
        part = (samples["label"].rank(method="min") - 1) * parts // len(samples)
        low, high = (samples["label"].groupby(part).transform(end) for end in ("min", "max"))
        return pd.Series([f"{int(p) + 1}: {a:g} to {b:g}" for p, a, b in zip(part, low, high, strict=True)], part.index)

    def require_trainable(self, samples: pd.DataFrame, train: pd.DataFrame, fold: int) -> None:
        if train["label"].nunique() < 2:
            raise InputError(f"In fold {fold}, every training patient has the same value. Check --target.")

    def describe(self, samples: pd.DataFrame, options: LabelOptions) -> list[str]:
        cohort = f"{pluralize(len(samples), 'sample')} of {pluralize(samples['patient_id'].nunique(), 'patient')}"
        low, median, high = samples["label"].quantile([0, 0.5, 1])
        return [f"Target {options.target}: {cohort}. Median {median:g}, from {low:g} to {high:g}."]

    def truth(self, samples: pd.DataFrame) -> Measured:
        zeros = np.zeros(len(samples))
        return Measured(*row_ids(samples), np.asarray(samples.get("label", zeros), float), zeros)

    # Model

    @property
    def logits(self) -> int:
        return 1

    def objective(self, truth: Measured, train: np.ndarray, balanced: bool) -> Objective:
        """The squared error of the standardised value."""
        centre, spread = truth.label[train].mean(), truth.label[train].std()
        standard = (truth.label - centre) / spread

        def loss(logits: "Tensor", samples: np.ndarray) -> "Tensor":
            return (logits[:, 0] - logits.new_tensor(standard[samples])) ** 2

        return Objective(loss, np.array([-centre]), scale=spread)

    def read_out(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0].copy()

    def is_read_out(self, outputs: np.ndarray) -> bool:
        return outputs.ndim == 1 and bool(np.isfinite(outputs).all())

    def with_outputs(self, truth: Measured, outputs: np.ndarray) -> Measured:
        return replace(truth, prediction=outputs)

    def outputs_of(self, found: Measured) -> np.ndarray:
        return found.prediction

    def comparable_loss(self, found: Measured, own_loss: float) -> float:
        return float(np.mean((found.prediction - found.label) ** 2))

    def likelihood(self, truth: Measured, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """A normal likelihood, at the variance that fits best, so that it does not depend on the unit."""
        errors = scores - truth.label[:, None]
        variance = np.mean(errors**2) + 1e-6 * truth.label.var() + 1e-300
        return len(errors) * np.log(variance) / 2, errors / variance

    def linear_targets(self, truth: Measured) -> np.ndarray:
        return truth.label[:, None]

    # Tables

    @classmethod
    def truth_columns(cls, table: Table) -> list[str] | None:
        return [table.require(*LABEL_COLUMNS)] if table.find(*PREDICTION_COLUMNS) else None

    @classmethod
    def read_predictions(cls, table: Table, ids: RowIds, columns: list[str]) -> Measured:
        label, prediction = (read_measurements(table, c)[0] for c in (columns[0], table.require(*PREDICTION_COLUMNS)))
        table.refuse(prediction.isna(), table.require(*PREDICTION_COLUMNS), "a number is needed")
        return Measured(*ids, label.to_numpy(), prediction.to_numpy())

    def describe_row(self, row: Mapping[str, Any]) -> str:
        return f"the prediction {row['prediction']:.4g}"

    # Scores

    def statistic(self, found: Measured, metrics: Sequence[str] | None = None) -> Statistic:
        metrics, parts = metrics or self.metrics, list[Statistic]()
        if others := [metric for metric in metrics if metric != "c_index"]:
            parts.append(Agreement(found.label, found.prediction, found.fold, others))
        if "c_index" in metrics:  # The share of pairs in the right order.
            events = np.ones(len(found), bool)
            parts.append(
                Concordance(Survival(found.sample, found.patient, found.fold, found.label, events, -found.prediction))
            )
        return Joined(parts)

    def support(self, found: Measured, metrics: Sequence[str]) -> np.ndarray:
        return np.full(len(metrics), found.cluster.max() + 1)

    # Report

    @property
    def headline_name(self) -> str:
        return "Spearman correlation"

    def table_names(self, config: EvaluateConfig) -> list[str]:
        return ["agreement"]

    def tables(
        self, groups: dict[str, Measured], reference: Measured | None, resampler: Resampler, config: EvaluateConfig
    ) -> Tables:
        """The points of Bland and Altman's plot, with the bias and the limits of agreement."""
        found = groups[ALL]
        table = found.frame().assign(
            mean=(found.label + found.prediction) / 2, difference=found.prediction - found.label
        )
        bias, reach = table["difference"].mean(), Z * table["difference"].std()
        return {"agreement": table.assign(bias=bias, limit_low=bias - reach, limit_high=bias + reach)}

    def calls_text(self, found: Measured) -> str:
        mae, r2 = point(self.statistic(found, ["mae", "r2"]), len(found))
        guess = np.abs(found.label - np.median(found.label)).mean()
        text = f"Mean absolute error {mae:.3g}, where always saying the median gives {guess:.3g}."
        return text if np.isnan(r2) else f"{text} R² {r2:.3f}."

    def worst_cases(self, found: Measured, count: int) -> np.ndarray:
        return np.argsort(-np.abs(found.prediction - found.label), kind="stable")[:count]

    def telling_cases(self, found: Measured, count: int) -> Iterator[tuple[int, str]]:
        """The highest predictions, and the largest errors."""
        picks = {"High": -found.prediction, "Far off": -np.abs(found.prediction - found.label)}
        for reason, key in picks.items():
            for row in np.argsort(key, kind="stable")[:count]:
                yield row, f"{reason}: {found.label[row]:g}, predicted as {found.prediction[row]:.3g}"
