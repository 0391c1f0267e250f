"""What every kind of outcome provides: its labels, loss, decisions, columns, metrics and report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self

import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.records import DecisionRule
from pulmo_ray.base.spelling import lacks_result
from pulmo_ray.base.tables import Table
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.options import Options, flag
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.stats.calibration import Estimate
from pulmo_ray.stats.metrics import Statistic, metric_name, point
from pulmo_ray.stats.predictions import P, Predictions, concatenate
from pulmo_ray.stats.resampling import Measure, Resampler, exchanged

if TYPE_CHECKING:
    from torch import Tensor

Tables = dict[str, pd.DataFrame]
# The sample, patient and fold of each row.
RowIds = tuple[np.ndarray, np.ndarray, np.ndarray]
FEW_EVENTS = 100
FEW_EVENTS_TEXT = f"With fewer than {FEW_EVENTS}, every figure here is rough."
OWN_CALLS = "The calls are the model's own, from the call column."
_WHOSE_OPTION = {
    **dict.fromkeys(["positive", "threshold", "thresholds_from", "refit_youden", "ppv", "npv"], "classes"),
    "horizon": "survival",
}


@dataclass(frozen=True)
class Objective:
    """What a model minimises. Whatever is estimated for it comes from training rows alone.

    Attributes:
        loss: From logits [B, outputs] and the numbers of their samples [B] to losses [B].
        shift: [outputs], subtracted from the logits before they are read out.
        scale: What the logits are multiplied by before that, for a kind that `is_scaled`.
        labels: Each sample's class, for aggregators that attend to each class in its own way.
    """

    loss: Callable[["Tensor", np.ndarray], "Tensor"]
    shift: np.ndarray
    labels: np.ndarray | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Task(ABC, Generic[P]):
    """One outcome to predict. `P` is the record of its predictions.

    A model's *logits* are read out as its *outputs*, such as probabilities or a risk, and a decision rule makes
    *calls* of those.

    Attributes:
        classes: The classes in the order of the outputs, if the kind has any.
        positive: The class whose sensitivity and PPV are the headline, where there are two.
    """

    classes: tuple[str, ...] = ()
    positive: str | None = None

    # Its name in model.json, and the record of its predictions.
    kind: ClassVar[str]
    record: ClassVar[type[Predictions]]
    # What a message calls the kinds that take the same options.
    family: ClassVar[str] = "numbers"
    # The option that names its column, and its columns in a table of samples or predictions.
    option: ClassVar[str] = "target"
    columns: ClassVar[tuple[str, ...]] = ("label",)
    # Whether all of a patient's rows are always one bag.
    is_of_the_patient: ClassVar[bool] = False
    # Whether its outputs are in a unit of the table's own, so that a model must store their scale.
    is_scaled: ClassVar[bool] = False
    # The rows of a fold whose outputs are kept.
    scored_roles: ClassVar[tuple[str, ...]] = ("val", "test")
    # Every metric, those of a sweep's tables, and the one that ranks models. For that one, higher is better.
    metrics: ClassVar[tuple[str, ...]]
    main_metrics: ClassVar[tuple[str, ...]]
    headline: ClassVar[str]
    # The headline of a model that knows nothing, and the metric that compares only cases of one fold.
    chance: ClassVar[float] = 0.5
    rank_metric: ClassVar[str]
    # The figures of its report, and its words for the methods.
    figures: ClassVar[tuple[str, ...]]
    loss_name: ClassVar[str]

    # Labels

    @classmethod
    @abstractmethod
    def read_outcomes(cls, table: Table, options: LabelOptions, notes: list[str], is_external: bool) -> pd.DataFrame:
        """Read each row's `columns`, with NaN where they are not known. An external table may lack some classes."""

    @classmethod
    def of_samples(cls, samples: pd.DataFrame, config: TaskOptions) -> Self:
        """Make the task of a development cohort."""
        cls().require_options(config, config.labels)
        return cls()

    def require_options(self, config: Options, where: str) -> None:
        """Refuse the options that do not apply to this kind."""
        for name, owner in _WHOSE_OPTION.items():
            if getattr(config, name, None) and owner != self.family:
                raise InputError(f"{flag(name)} is for {owner}, and {where} is of {self.kind}.")

    def adopt(self, samples: pd.DataFrame, where: str) -> pd.DataFrame:
        """Spell another cohort's outcomes as this task does."""
        return samples

    @classmethod
    @abstractmethod
    def strata(cls, samples: pd.DataFrame) -> pd.Series:
        """Name each sample's group of like outcomes. Every fold gets its share of each."""

    @abstractmethod
    def require_trainable(self, samples: pd.DataFrame, train: pd.DataFrame, fold: int) -> None:
        """Refuse a fold whose `train` samples cannot teach the task."""

    @abstractmethod
    def describe(self, samples: pd.DataFrame, options: LabelOptions) -> list[str]:
        """Say what is predicted, and in whom."""

    @abstractmethod
    def truth(self, samples: pd.DataFrame) -> P:
        """Return the samples' outcomes as predictions that say nothing yet. Outcomes that they lack are zeros."""

    # Model

    @property
    @abstractmethod
    def logits(self) -> int:
        """The number of values that an aggregator gives."""

    @abstractmethod
    def objective(self, truth: P, train: np.ndarray, balanced: bool) -> Objective:
        """Make the loss of a fold. A `balanced` one weighs all classes alike."""

    @abstractmethod
    def read_out(self, logits: np.ndarray) -> np.ndarray:
        """Turn logits [B, logits] into outputs."""

    @abstractmethod
    def is_read_out(self, outputs: np.ndarray) -> bool:
        """Whether stored outputs can have come from `read_out`."""

    @abstractmethod
    def with_outputs(self, truth: P, outputs: np.ndarray) -> P:
        """Put a model's outputs beside the truth."""

    @abstractmethod
    def outputs_of(self, found: P) -> np.ndarray:
        """The inverse of `with_outputs`."""

    def with_foci(self, found: P, focus_mm: np.ndarray) -> P:
        """Add the size of each row's largest focus, for kinds that have `clear_groups`."""
        return found

    def comparable_loss(self, found: P, own_loss: float) -> float:
        """Return a loss by which different aggregators can be ranked."""
        return own_loss

    @abstractmethod
    def likelihood(self, truth: P, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """For a linear model's scores [N, K], return the negative log-likelihood and its gradient."""

    @abstractmethod
    def linear_targets(self, truth: P) -> np.ndarray:
        """Return the values [N, K] whose least-squares fit is, but for its scale and offset, a model's scores."""

    def clear_groups(self, truth: P) -> dict[int, np.ndarray]:
        """For each class that may be the one without any focus of a telling kind of tile, mark its rows."""
        return {}

    def as_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Put outputs on the scale of a linear model's scores [N, K]."""
        return outputs[:, None]

    def as_outputs(self, scores: np.ndarray) -> np.ndarray:
        """Read a linear model's scores [N, K] out. A single score stands for every logit."""
        return self.read_out(np.broadcast_to(scores, (len(scores), self.logits)))

    # Decisions

    def fit_rule(self, validation: P, training_outputs: np.ndarray | None = None) -> DecisionRule:
        """Fit one fold's rule, on rows that it never tests."""
        return DecisionRule()

    def with_triage(self, rule: DecisionRule, validation: P, ppv: float) -> DecisionRule:
        return rule

    def with_horizon(self, rule: DecisionRule, held_out: P, horizon: float) -> DecisionRule:
        """Add to a fold's rule how its outputs become the probability of an event by a time."""
        return rule

    def decide(self, found: P, rule: DecisionRule) -> P:
        """Add the rule's calls to a model's raw outputs."""
        return found

    def check_rule(self, rule: DecisionRule) -> None:
        """Raise a ValueError if a stored rule cannot be of this task."""
        if rule.triage:
            raise ValueError("it names a class that it does not have")

    @classmethod
    def thresholds_of_version_1(cls, thresholds: dict[str, float], folds: int) -> dict[str, float]:
        """Select those of a first-release model's thresholds that can be trusted."""
        return thresholds

    def rule_notes(self, rule: DecisionRule, model: str) -> list[str]:
        return []

    # Tables

    @classmethod
    @abstractmethod
    def truth_columns(cls, table: Table) -> list[str] | None:
        """Name the columns of a table of predictions that hold the truth, or return None if it is of another kind."""

    @classmethod
    def lacks_truth(cls, table: Table, columns: list[str]) -> np.ndarray:
        return np.any([lacks_result(table.cells[column]) for column in columns], axis=0)

    @classmethod
    @abstractmethod
    def read_predictions(cls, table: Table, ids: RowIds, columns: list[str]) -> P:
        """Read the rows of a table of predictions whose truth is in `columns`."""

    @classmethod
    def of_predictions(cls, found: P) -> Self:
        return cls()

    def aligned(self, other: P, names: tuple[str, str]) -> P:
        """Put another table's predictions in this task's terms."""
        return other

    def prediction_table(self, found: P, rule: DecisionRule, has_triage: bool) -> pd.DataFrame:
        """The table that `predict` writes."""
        return found.frame()

    @abstractmethod
    def describe_row(self, row: Mapping[str, Any]) -> str:
        """Put one row of that table in a few words, such as `mutant (0.912)`."""

    # Scores

    @abstractmethod
    def statistic(self, found: P, metrics: Sequence[str] | None = None) -> Statistic:
        """Make the function that computes some `metrics`, or all, for any weights of the rows."""

    @abstractmethod
    def support(self, found: P, metrics: Sequence[str]) -> np.ndarray:
        """For each key of the statistic, count the patients of the rarest kind that its variance rests on."""

    def model_metrics(self, found: P, resampler: Resampler, allowance: float) -> list[Estimate]:
        """Estimate what takes a fitted model, such as a calibration slope. Variances are multiplied by `allowance`."""
        return []

    def with_covariates(self, found: P, design: np.ndarray) -> P:
        """Add the columns [N, D] that `model_metrics` adjust for."""
        return found

    def exchange_measure(self, a: P, b: P, metric: str, fold: np.ndarray) -> Measure:
        """Make the function that gives a minus b, after exchanging the predictions of the rows of weight 0."""
        if metric in (self.rank_metric, "c_index", "auprc"):
            a, b = self.ranked(a, fold), self.ranked(b, fold)
        return partial(exchanged, self.statistic(concatenate([a, b]), [metric]))

    def ranked(self, found: P, fold: np.ndarray) -> P:
        """Replace outputs by their ranks within `fold`. Two models' scores can be exchanged only on a common scale."""
        outputs = self.outputs_of(found)
        ranks = pd.DataFrame(outputs).groupby(fold).rank().to_numpy().reshape(outputs.shape)
        return self.with_outputs(replace(found, fold=fold), ranks / len(found))

    def delong_variance(self, a: P, b: P) -> np.ndarray:
        """The variance of the difference in each AUC, for kinds that have that metric."""
        raise NotImplementedError

    def score(self, found: P) -> float:
        """Return the headline metric of raw outputs, or NaN if it is undefined."""
        return float(point(self.statistic(self.decide(found, DecisionRule()), [self.headline]), len(found))[-1])

    def work_per_resample(self, found: P) -> int:
        return len(found) * len(found).bit_length()

    # Report

    @property
    def headline_name(self) -> str:
        return metric_name(self.headline)

    @abstractmethod
    def table_names(self, config: EvaluateConfig) -> list[str]:
        """Name the tables that `tables` makes."""

    def as_evaluated(self, found: P, config: EvaluateConfig, notes: list[str]) -> tuple[P, str]:
        """Apply the options of `evaluate`, and say how the calls were made."""
        self.require_options(config, config.predictions)
        return found, ""

    @abstractmethod
    def tables(self, groups: dict[str, P], reference: P | None, resampler: Resampler, config: EvaluateConfig) -> Tables:
        """Make an evaluation's tables besides the metrics. Thresholds may be fixed on `reference`."""

    @abstractmethod
    def calls_text(self, found: P) -> str:
        """Say how the calls fared, in a sentence or two."""

    def cautions(self, found: P, overall: pd.DataFrame) -> Iterator[str]:
        """Say what a reader should be wary of. `overall` has the whole cohort's metrics, by name."""
        yield from ()

    def worst_cases(self, found: P, count: int) -> np.ndarray:
        """Pick the rows of the most confident errors."""
        return np.zeros(0, int)

    def methods_text(self) -> str:
        """Say how a new model's calls are made."""
        return ""

    @abstractmethod
    def telling_cases(self, found: P, count: int) -> Iterator[tuple[int, str]]:
        """Pick the rows whose slides are worth a look, each with a caption."""


def row_ids(samples: pd.DataFrame) -> RowIds:
    return samples["sample_id"].to_numpy(object), samples["patient_id"].to_numpy(object), np.zeros(len(samples), int)


def count_patients(found: Predictions, rows: np.ndarray) -> int:
    return len(np.unique(found.cluster[rows]))
