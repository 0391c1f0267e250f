"""Classes without an order, such as a subtype or a mutation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import special

from pulmo_ray.base.errors import InputError, format_list, pluralize
from pulmo_ray.base.records import DecisionRule
from pulmo_ray.base.spelling import codes_of, fold_spelling
from pulmo_ray.base.tables import Table, stated_codes
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.stats import EvaluateConfig
from pulmo_ray.config.train import TaskOptions
from pulmo_ray.stats import curves, operating
from pulmo_ray.stats.calibration import Estimate, calibration_metrics
from pulmo_ray.stats.decisions import fit_triage, likeliest_reaching, smoothed_youden, triage_calls
from pulmo_ray.stats.delong import delong_variance, exchanged_auc
from pulmo_ray.stats.metrics import CLASS_METRICS, ClassMetrics, Statistic, calls_of, metric_name
from pulmo_ray.stats.predictions import (
    MAX_CLASSES,
    OVERALL,
    Classified,
    class_index,
    class_order,
    concatenate,
    likeliest,
    positive_class,
)
from pulmo_ray.stats.resampling import Measure, Resampler
from pulmo_ray.stats.scores import ALL, stack_groups
from pulmo_ray.tasks.class_labels import read_classes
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

LABEL_COLUMNS = ("label", "truth", "true_label", "y_true", "target")
_PROBABILITY = re.compile(r"prob[_ ]\s*(.+)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Classification(Task[Classified]):
    """Outputs are probabilities [N, C]. Of two classes, the positive one is called from a threshold."""

    kind = "classification"
    family = "classes"
    record: ClassVar[type[Classified]] = Classified
    metrics: ClassVar[tuple[str, ...]] = CLASS_METRICS
    # The columns of the HiLA-MIL paper's tables, where PPV is precision and sensitivity is recall.
    main_metrics: ClassVar[tuple[str, ...]] = ("auc", "accuracy", "ppv", "sensitivity", "specificity", "f1")
    headline = rank_metric = "auc"
    figures = ("roc", "confusion", "calibration", "decision_curve")
    loss_name = "cross-entropy"

    # Labels

    @classmethod
    def read_outcomes(cls, table: Table, options: LabelOptions, notes: list[str], is_external: bool) -> pd.DataFrame:
        return read_classes(table, options, notes, may_lack=is_external)

    @classmethod
    def of_samples(cls, samples: pd.DataFrame, config: TaskOptions) -> Self:
        cls().require_options(config, config.labels)
        classes = cls._classes_of(set(samples["label"]), config)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"{config.labels}: {config.target} has {pluralize(len(classes), 'class', 'classes')} among the matched "
                f"slides ({format_list(classes)}), and 2 to {MAX_CLASSES} are needed. Check --target."
            )
        if OVERALL in map(fold_spelling, classes):
            raise InputError(
                f"{config.labels}: '{OVERALL}' names the mean of the classes. Rename that class with --classes."
            )
        return cls(classes, positive_class(classes, config.positive or cls._usual_positive(classes)))

    @classmethod
    def _classes_of(cls, labels: set[str], config: TaskOptions) -> tuple[str, ...]:
        return tuple(sorted(labels, key=class_order))

    @classmethod
    def _usual_positive(cls, classes: tuple[str, ...]) -> str | None:
        return positive_class(classes, None)

    def adopt(self, samples: pd.DataFrame, where: str) -> pd.DataFrame:
        known = {name: self.classes[class_index(self.classes, name, where)] for name in samples["label"].unique()}
        return samples.assign(label=samples["label"].map(known))

    @classmethod
    def strata(cls, samples: pd.DataFrame) -> pd.Series:
        return samples["label"].astype(str)

    def require_trainable(self, samples: pd.DataFrame, train: pd.DataFrame, fold: int) -> None:
        if not (absent := sorted(set(self.classes) - set(train["label"]))):
            return
        counts = samples.groupby("label")["patient_id"].nunique()
        names = format_list(f"{name} ({counts[name]} in all)" for name in absent)
        remedy = "Merge or drop rare classes with --classes, or split in another way."
        if pd.to_numeric(counts.index, errors="coerce").notna().all():
            remedy += " If --target is a measurement, such as age, give --kind regression."
        raise InputError(f"Fold {fold} has no training patient of the class {names}. {remedy}")

    def describe(self, samples: pd.DataFrame, options: LabelOptions) -> list[str]:
        counts = samples["label"].value_counts()
        form = "{} (n = {:,})" if any(name[-1].isdigit() for name in self.classes) else "{} {:,}"
        classes = format_list((form.format(name, counts[name]) for name in self.classes), 20)
        cohort = f"{pluralize(len(samples), 'sample')} of {pluralize(samples['patient_id'].nunique(), 'patient')}"
        lines = [f"Target {options.target}: {cohort}. Classes: {classes}."]
        if self.positive:
            lines.append(f"Positive class: {self.positive}.")
        return lines

    def truth(self, samples: pd.DataFrame) -> Classified:
        labels = samples["label"].map(self.classes.index) if "label" in samples else np.zeros(len(samples))
        probability = np.zeros((len(samples), len(self.classes)))
        return self.record(*row_ids(samples), self.classes, np.asarray(labels, int), probability, self.positive)

    # Model

    @property
    def logits(self) -> int:
        return len(self.classes)

    def objective(self, truth: Classified, train: np.ndarray, balanced: bool) -> Objective:
        """Cross-entropy. A weight N / (C N_c) multiplies the loss itself: in a mean over one bag it would cancel."""
        counts = np.bincount(truth.label[train], minlength=self.logits)
        weights = len(train) / (self.logits * counts) if balanced else np.ones(self.logits)
        weighted_truth = truth.truth * weights

        def loss(logits: "Tensor", samples: np.ndarray) -> "Tensor":
            logs = logits.log_softmax(dim=1)
            return -(logs.new_tensor(weighted_truth[samples]) * logs).sum(dim=1)

        # Weights raise each logit by their logarithm, which must come off before it is a probability.
        return Objective(loss, np.log(weights), truth.label)

    def read_out(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits, axis=1)

    def is_read_out(self, outputs: np.ndarray) -> bool:
        is_shaped = outputs.shape[1:] == (self.logits,)
        return bool(is_shaped and (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1))

    def with_outputs(self, truth: Classified, outputs: np.ndarray) -> Classified:
        return replace(truth, probability=outputs.reshape(truth.probability.shape))

    def outputs_of(self, found: Classified) -> np.ndarray:
        return found.probability

    def with_foci(self, found: Classified, focus_mm: np.ndarray) -> Classified:
        return replace(found, focus_mm=focus_mm)

    def comparable_loss(self, found: Classified, own_loss: float) -> float:
        """The fit's own loss may be weighted."""
        return float(-np.log(found.probability[found.truth].clip(1e-300)).mean())

    def likelihood(self, truth: Classified, scores: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(scores, axis=1)
        return -logs[truth.truth].sum(), np.exp(logs) - truth.truth

    def linear_targets(self, truth: Classified) -> np.ndarray:
        return truth.truth.astype(float)

    def clear_groups(self, truth: Classified) -> dict[int, np.ndarray]:
        """Mark each class's rows, since any may be the one without foci."""
        return dict(enumerate(truth.truth.T))

    def as_scores(self, outputs: np.ndarray) -> np.ndarray:
        return np.log(outputs.clip(1e-6))

    # Decisions

    def fit_rule(self, validation: Classified, training_outputs: np.ndarray | None = None) -> DecisionRule:
        if (index := validation.positive_index) is None:
            return DecisionRule()
        threshold = smoothed_youden(validation.label == index, validation.probability[:, index])
        return DecisionRule(thresholds={self.classes[index]: threshold})

    def with_triage(self, rule: DecisionRule, validation: Classified, ppv: float) -> DecisionRule:
        return rule.model_copy(update={"triage": fit_triage(validation, ppv)})

    def decide(self, found: Classified, rule: DecisionRule) -> Classified:
        index = found.positive_index
        if index is not None and (threshold := rule.thresholds.get(self.classes[index])) is not None:
            call = np.where(found.probability[:, index] >= threshold, index, 1 - index)
            return replace(found, call=call, threshold=np.full(len(found), threshold))
        reaching = likeliest_reaching(self.classes, found.probability, rule.thresholds)
        return replace(found, call=np.where(reaching >= 0, reaching, likeliest(self.classes, found.probability)))

    def check_rule(self, rule: DecisionRule) -> None:
        if not {self.positive, *rule.thresholds, *rule.triage} <= {None, *self.classes}:
            raise ValueError("it names a class that it does not have")
        if not all(0 <= threshold <= 1 for threshold in rule.thresholds.values()):
            raise ValueError("a threshold is not between 0 and 1")

    # Tables

    @classmethod
    def truth_columns(cls, table: Table) -> list[str] | None:
        return [table.require(*LABEL_COLUMNS)] if _probability_columns(table) else None

    @classmethod
    def lacks_truth(cls, table: Table, columns: list[str]) -> np.ndarray:
        """A class may be called "unknown"."""
        return super().lacks_truth(table, columns) & (codes_of(table.cells[columns[0]], _classes_in(table)) < 0)

    @classmethod
    def read_predictions(cls, table: Table, ids: RowIds, columns: list[str]) -> Classified:
        classes = _classes_in(table)
        labels = codes_of(table.cells[columns[0]], classes)
        table.refuse(labels < 0, columns[0], f"an unknown label. The prob_ columns are for {format_list(classes, 10)}")
        probability, calls = _read_probabilities(table), stated_codes(table, "call", classes)
        return Classified(*ids, classes, labels, probability, _read_positive(table, classes), calls)

    @classmethod
    def of_predictions(cls, found: Classified) -> Self:
        return cls(found.classes, positive_class(found.classes, found.positive or cls._usual_positive(found.classes)))

    def aligned(self, other: Classified, names: tuple[str, str]) -> Classified:
        if len(self.classes) != len(other.classes):
            classes = f"{format_list(self.classes)}, against {format_list(other.classes)}"
            raise InputError(f"{names[0]} and {names[1]} have different classes: {classes}.")
        order = np.array([class_index(other.classes, name, names[1]) for name in self.classes])
        renumbered = np.argsort(order)
        return replace(
            self.record(**{field.name: getattr(other, field.name) for field in fields(other)}),
            classes=self.classes,
            label=renumbered[other.label],
            probability=other.probability[:, order],
            positive=self.positive,
            call=renumbered[other.called],
        )

    def prediction_table(self, found: Classified, rule: DecisionRule, has_triage: bool) -> pd.DataFrame:
        table = found.frame()
        if has_triage:
            cleared = triage_calls(self.classes, found.probability, rule)
            table.insert(table.columns.get_loc("call") + 1, "triage", cleared)
        return table

    def describe_row(self, row: Mapping[str, Any]) -> str:
        score = f"{row['prob_' + row['call']]:.3f}"
        if "threshold" in row:
            score = f"{row['positive']} {row['prob_' + row['positive']]:.3f}, threshold {row['threshold']:.3f}"
        triage = f", triage: {row['triage']}" if "triage" in row else ""
        focus = f", largest focus {row['focus_mm']:.2f} mm" if row.get("focus_mm", 0) > 0 else ""
        return f"{row['call']} ({score}){focus}{triage}"

    # Scores

    def statistic(self, found: Classified, metrics: Sequence[str] | None = None) -> Statistic:
        return ClassMetrics(found, calls_of(found), metrics or self.metrics)

    def support(self, found: Classified, metrics: Sequence[str]) -> np.ndarray:
        truth, calls = found.truth.T, calls_of(found).T
        rests_on = {
            "auc": [truth, ~truth],
            "auprc": [truth],
            "sensitivity": [truth],
            "specificity": [~truth],
            "ppv": [calls],
            "npv": [~calls],
            "f1": [truth | calls],
        }
        counts = []
        for metric in metrics:
            kinds = rests_on.get(metric, [np.ones_like(truth)])
            by_class = np.min([[count_patients(found, rows) for rows in kind] for kind in kinds], axis=0)
            rarest = min(by_class[by_class > 0], default=0)
            counts += [*by_class, rarest if found.positive_index is None else by_class[found.positive_index]]
        return np.array(counts)

    def model_metrics(self, found: Classified, resampler: Resampler, allowance: float) -> list[Estimate]:
        by_class = [
            calibration_metrics(name, truth, probability, found.cluster, allowance)
            for name, truth, probability in zip(found.classes, found.truth.T, found.probability.T, strict=True)
        ]
        if found.positive_index is not None:
            by_class.append([row._replace(name=OVERALL) for row in by_class[found.positive_index]])
        return [row for rows in zip(*by_class, strict=True) for row in rows]

    def exchange_measure(self, a: Classified, b: Classified, metric: str, fold: np.ndarray) -> Measure:
        a, b = replace(a, call=a.called), replace(b, call=b.called)
        if metric == "auc":
            return exchanged_auc(concatenate([self.ranked(a, fold), self.ranked(b, fold)]))
        return super().exchange_measure(a, b, metric, fold)

    def delong_variance(self, a: Classified, b: Classified) -> np.ndarray:
        return delong_variance(a, b)

    def work_per_resample(self, found: Classified) -> int:
        return len(found) * len(self.classes)

    # Report

    @property
    def headline_name(self) -> str:
        return "AUC" if len(self.classes) == 2 else "macro AUC"

    def table_names(self, config: EvaluateConfig) -> list[str]:
        names = ["confusion", "errors", "roc", "calibration", "decision_curve"]
        if config.threshold or config.thresholds_from or config.refit_youden:
            names.append("operating_points")
        if config.ppv or config.npv:
            names.append("triage")
        return names

    def as_evaluated(self, found: Classified, config: EvaluateConfig, notes: list[str]) -> tuple[Classified, str]:
        self.require_options(config, config.predictions)
        found = replace(found, positive=positive_class(self.classes, config.positive or self.positive))
        if (given := _given_thresholds(found, config)) and len(self.classes) == 2:
            [(index, threshold)] = given.items()
            notes.append(f"A case is called {self.classes[index]} at a probability of {threshold:g} or more.")
            return replace(found, call=np.where(found.probability[:, index] >= threshold, index, 1 - index)), notes[-1]
        if found.call is None:
            return found, "The table has no calls, so the likeliest class is called."
        return found, OWN_CALLS

    def tables(
        self, groups: dict[str, Classified], reference: Classified | None, resampler: Resampler, config: EvaluateConfig
    ) -> Tables:
        found = groups[ALL]
        tables = {
            "confusion": stack_groups({name: curves.confusion(rows, calls_of(rows)) for name, rows in groups.items()}),
            "errors": stack_groups({name: curves.errors(rows, calls_of(rows)) for name, rows in groups.items()}),
            "roc": curves.roc_curves(found),
            "calibration": curves.calibration(found),
            "decision_curve": curves.decision_curves(found),
        }
        fixed = _given_thresholds(found, config) or (operating.youden_thresholds(reference) if reference else {})
        rules: list[dict[int, float] | None] = [fixed] if fixed else []
        if config.refit_youden:
            rules.append(None)
        if rules:
            points = {
                name: pd.concat(operating.operating_points(group, resampler, found.folds, rule) for rule in rules)
                for name, group in groups.items()
            }
            tables["operating_points"] = stack_groups(points)
        if bars := {metric: bar for metric, bar in [("ppv", config.ppv), ("npv", config.npv)] if bar}:
            tables["triage"] = operating.triage(found, bars, reference)
        return tables

    def calls_text(self, found: Classified) -> str:
        is_right = found.called == found.label
        if (positive := found.positive_index) is None:
            return f"The call is right for {is_right.sum():,} of {pluralize(len(found), 'sample')}."

        def rate(rows: np.ndarray) -> str:
            if not rows.any():
                return "undefined"
            return f"{is_right[rows].mean():.3f} ({is_right[rows].sum():,} of {rows.sum():,})"

        sensitivity, specificity = rate(found.label == positive), rate(found.label != positive)
        return f"Calling {self.classes[positive]}: sensitivity {sensitivity}, specificity {specificity}."

    def cautions(self, found: Classified, overall: pd.DataFrame) -> Iterator[str]:
        counts = {name: count_patients(found, rows) for name, rows in zip(found.classes, found.truth.T, strict=True)}
        if counts[rarest := min(counts, key=counts.__getitem__)] < FEW_EVENTS:
            yield f"The rarest class, {rarest}, has {pluralize(counts[rarest], 'patient')}. {FEW_EVENTS_TEXT}"
        for metric, ideal in {"calibration_slope": 1, "calibration_intercept": 0}.items():
            if metric in overall.index and (overall.at[metric, "low"] > ideal or overall.at[metric, "high"] < ideal):
                value = f"{metric_name(metric).lower()} is {overall.at[metric, 'value']:.2f}, not {ideal}"
                yield f"The probabilities should not be taken at face value: the {value}."

    def worst_cases(self, found: Classified, count: int) -> np.ndarray:
        wrong = np.flatnonzero(found.called != found.label)
        return wrong[np.argsort(found.probability[wrong, found.label[wrong]], kind="stable")[:count]]

    def methods_text(self) -> str:
        if len(self.classes) > 2:
            return "The likeliest class was called."
        return f"The class {self.positive} was called from a smoothed Youden threshold on each fold's validation rows."

    def telling_cases(self, found: Classified, count: int) -> Iterator[tuple[int, str]]:
        """The surest right call of each class, and the surest wrong calls."""
        call = found.called
        sureness = found.probability[np.arange(len(found)), call]
        order = np.argsort(-sureness, kind="stable")
        is_right = (call == found.label)[order]
        right, wrong = order[is_right], order[~is_right]
        for row in right[np.unique(call[right], return_index=True)[1]][: count + 1]:
            yield row, f"Correct: {self.classes[call[row]]} ({sureness[row]:.3f})"
        for row in wrong[:count]:
            label, called = self.classes[found.label[row]], self.classes[call[row]]
            yield row, f"Mistaken: {label}, called {called} ({sureness[row]:.3f})"


def _probability_columns(table: Table) -> list[str]:
    return [column for column in table.cells if _PROBABILITY.fullmatch(column)]


def probability_columns(table: Table) -> dict[str, str]:
    """Find each class's column of probabilities."""
    return dict(zip(_classes_in(table), _probability_columns(table), strict=True))


def _classes_in(table: Table) -> tuple[str, ...]:
    url, columns = table.url, _probability_columns(table)
    classes = tuple(_PROBABILITY.sub(r"\1", column) for column in columns)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{url} has {format_list(columns)}: one prob_<class> for each of 2 to {MAX_CLASSES} classes is needed."
        )
    keys = [fold_spelling(name) for name in (OVERALL, *classes)]
    for index, name in enumerate(classes, 1):
        if keys[index] in keys[:index]:
            raise InputError(f"{url}: the class '{name}' is there twice, or has the name of the mean. Rename it.")
    return classes


def _read_probabilities(table: Table) -> np.ndarray:
    columns = _probability_columns(table)
    probability = np.column_stack([table.numbers(column) for column in columns])
    for column, values in zip(columns, probability.T, strict=True):
        table.refuse((values < -1e-6) | (values > 1 + 1e-6), column, "a probability lies between 0 and 1")
    total = probability.sum(axis=1)
    if (off := np.flatnonzero(np.abs(total - 1) > 0.001 + 1e-9)).size:
        raise InputError(
            f"{table.url}, row {table.cells.index[off[0]]}: the probabilities sum to {total[off[0]]:.4g}, not to 1 "
            f"({pluralize(len(off), 'such row')}). Give every class its column, with four decimals or more."
        )
    return probability.clip(0, 1)


def _read_positive(table: Table, classes: tuple[str, ...]) -> str | None:
    if (codes := stated_codes(table, "positive", classes)) is None:
        return None
    table.refuse(codes != codes[0], table.require("positive"), "every row must name the same positive class")
    return classes[codes[0]]


def _given_thresholds(found: Classified, config: EvaluateConfig) -> dict[int, float]:
    thresholds: dict[int, float] = {}
    for text in config.threshold:
        name, _, number = text.rpartition("=")
        value = pd.to_numeric(number, errors="coerce")
        if not 0 <= value <= 1 or not (name := name or found.positive or ""):
            raise InputError(f"--threshold {text}: write a class and a probability, such as {found.classes[-1]}=0.3.")
        if thresholds.setdefault(class_index(found.classes, name, "--threshold"), float(value)) != value:
            raise InputError(f"--threshold is given twice for {name}. Give one.")
        if len(thresholds) == len(found.classes) == 2:
            raise InputError("--threshold: of two classes, one's threshold decides both. Give only one.")
    return thresholds
