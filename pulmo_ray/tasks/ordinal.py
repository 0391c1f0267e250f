"""Classes with an order, such as a grade or the size of a metastasis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from pulmo_ray.base.errors import InputError, format_list
from pulmo_ray.base.measurements import parse_range
from pulmo_ray.base.records import DecisionRule
from pulmo_ray.base.tables import Table
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.stats.agreement import Agreement, Joined
from pulmo_ray.stats.metrics import CLASS_METRICS, Statistic, point
from pulmo_ray.stats.predictions import BELOW, Classified, Graded, class_index
from pulmo_ray.tasks.classification import Classification
from pulmo_ray.tasks.task import Objective, RowIds, count_patients

if TYPE_CHECKING:
    from torch import Tensor


def ordered_names(texts: Sequence[str]) -> list[str]:
    """List the classes of --order, which are joined by commas or given one by one."""
    return [name.strip() for name in (texts[0].split(",") if len(texts) == 1 else texts)]


def _in_order(classes: Sequence[str], names: Sequence[str], where: str) -> tuple[str, ...]:
    ordered = [classes[class_index(tuple(classes), name, where)] for name in names]
    if len(set(ordered)) < len(ordered):
        raise InputError(f"{where}: a class is named twice.")
    if left := [name for name in classes if name not in ordered]:
        raise InputError(f"{where} lacks {format_list(left)}. Give each class its place, or drop it with --classes.")
    return tuple(ordered)


@dataclass(frozen=True)
class Ordinal(Classification):
    """Outputs are probabilities [N, C], from the lowest class up. The call is the median class."""

    kind = "ordinal"
    record = Graded
    metrics = ("kappa", *CLASS_METRICS)
    main_metrics = ("kappa", "auc", "accuracy")
    headline = "kappa"
    chance = 0.0
    loss_name = "the log loss of every cut between the ordered classes"

    @classmethod
    def _classes_of(cls, labels: set[str], config: TaskOptions) -> tuple[str, ...]:
        """Put the classes in order. Without --order, the order is that of --classes, or of labels that are numbers."""
        names = ordered_names(config.order or [text.partition("=")[0] for text in config.classes] or [""])
        if config.order or config.classes:
            return _in_order(sorted(labels), names, f"--order {','.join(names)}")
        values = {label: found.low for label in labels if (found := parse_range(label))}
        if len(set(values.values())) < len(labels):
            raise InputError(f"--kind ordinal: give the order of {format_list(sorted(labels), 10)} with --order.")
        return tuple(sorted(values, key=values.__getitem__))

    @classmethod
    def _usual_positive(cls, classes: tuple[str, ...]) -> str | None:
        return classes[1] if len(classes) == 2 else None

    # Model

    def objective(self, truth: Classified, train: np.ndarray, balanced: bool) -> Objective:
        """Make the loss.

        Each cut between neighbouring classes has a log loss, so a call costs more the further off it is.

        Weights would bend the probabilities in a way that no shift undoes, so there are none.
        """
        is_above = truth.label[:, None] > np.arange(self.logits - 1)

        def loss(logits: "Tensor", samples: np.ndarray) -> "Tensor":
            logs = logits.log_softmax(dim=1)
            below, above = logs.logcumsumexp(dim=1)[:, :-1], logs.flip(1).logcumsumexp(dim=1).flip(1)[:, 1:]
            return -above.where(logits.new_tensor(is_above[samples]) > 0, below).sum(dim=1)

        return Objective(loss, np.zeros(self.logits), truth.label)

    def linear_targets(self, truth: Classified) -> np.ndarray:
        """One score moves the odds of each class against the one below it: the adjacent-category model."""
        return np.outer(truth.label, np.arange(self.logits) - (self.logits - 1) / 2)

    def clear_groups(self, truth: Classified) -> dict[int, np.ndarray]:
        return {0: truth.label == 0}

    # Decisions

    def decide(self, found: Classified, rule: DecisionRule) -> Classified:
        if rule.thresholds:
            return super().decide(found, rule)
        return replace(found, call=(found.probability.cumsum(axis=1)[:, :-1] < 0.5).sum(axis=1))

    # Tables

    @classmethod
    def truth_columns(cls, table: Table) -> list[str] | None:
        column = table.find("order")
        return super().truth_columns(table) if column and BELOW in table.cells[column].iloc[0] else None

    @classmethod
    def read_predictions(cls, table: Table, ids: RowIds, columns: list[str]) -> Classified:
        found, cells = super().read_predictions(table, ids, columns), table.cells[column := table.require("order")]
        table.refuse(cells != cells.iloc[0], column, "every row must give the same order")
        classes = _in_order(found.classes, cells.iloc[0].split(BELOW), f"{table.url}: the order")
        graded = cls(classes, found.positive or cls._usual_positive(classes)).aligned(found, (table.url, table.url))
        return replace(graded, call=None) if found.call is None else graded

    # Scores

    def statistic(self, found: Classified, metrics: Sequence[str] | None = None) -> Statistic:
        metrics, parts = metrics or self.metrics, list[Statistic]()
        if "kappa" in metrics:
            parts.append(Agreement(found.label, found.called, found.fold, ["kappa"]))
        if others := [metric for metric in metrics if metric != "kappa"]:
            parts.append(super().statistic(found, others))
        return Joined(parts)

    def support(self, found: Classified, metrics: Sequence[str]) -> np.ndarray:
        others = super().support(found, [metric for metric in metrics if metric != "kappa"])
        return np.r_[count_patients(found, found.label >= 0), others] if "kappa" in metrics else others

    # Report

    @property
    def headline_name(self) -> str:
        return "quadratic kappa"

    def calls_text(self, found: Classified) -> str:
        if len(self.classes) == 2:
            return super().calls_text(found)
        near = (np.abs(found.called - found.label) <= 1).sum()
        auc = point(self.statistic(found, ["auc"]), len(found))[-1]
        text = f"{super().calls_text(found).removesuffix('.')}, and within one class for {near:,}."
        return text if np.isnan(auc) else f"{text} Macro AUC {auc:.3f}."

    def methods_text(self) -> str:
        if len(self.classes) == 2:
            return super().methods_text()
        return f"The classes were ordered {BELOW.join(self.classes)}, and the median class was called."
