"""Options of the verbs that analyse predictions and reads."""

from typing import Annotated, Literal

from pydantic import Field

from pulmo_ray.config.options import (
    ClusterOptions,
    IdOptions,
    Location,
    OneOrMore,
    Options,
    PatientOptions,
    SeedOptions,
    Text,
)

Metric = Literal[
    "auc",
    "accuracy",
    "sensitivity",
    "specificity",
    "ppv",
    "npv",
    "f1",
    "brier",
    "auprc",
    "kappa",
    "c_index",
    "spearman",
    "mae",
    "r2",
    "concordance",
]


class ResamplingOptions(SeedOptions):
    resamples: int = Field(1000, ge=100, le=100_000, description="Number of bootstrap resamples.")


class PermutationOptions(ResamplingOptions):
    permutations: int = Field(10_000, ge=100, le=1_000_000, description="Number of permutations.")


class IntervalOptions(ResamplingOptions):
    intervals: Literal["wilson", "percentile"] = Field(
        "wilson", description="percentile gives the papers' plain intervals, which are too narrow."
    )


class OrderOptions(Options):
    order: Annotated[list[Text], OneOrMore] = Field(
        [], description="The classes from lowest to highest, as A,B,C, if the table does not say. It adds kappa."
    )


class StageOptions(IdOptions):
    labels: Location | None = None
    stage: Literal["camelyon17", "lung"] | None = Field(
        None,
        description="Give each patient's pN from the calls of their nodes: camelyon17, or lung, which needs the "
        "columns station and side in --labels.",
    )


class HorizonOptions(Options):
    horizon: float | None = Field(
        None, gt=0, description="For survival: a time, in the table's unit, at which to score AUC and calibration."
    )


class EvaluateConfig(HorizonOptions, OrderOptions, StageOptions, IntervalOptions, ClusterOptions):
    positional = "predictions"
    tables = (
        *("metrics", "confusion", "errors", "roc", "calibration", "decision_curve"),
        *(
            "operating_points",
            "triage",
            "survival",
            "kaplan_meier",
            "agreement",
            "stages",
            "horizon",
            "characteristics",
        ),
    )
    predictions: Location = Field(
        description="Table of sample_id, patient_id, any fold; and label with prob_<class> or prediction, or time, "
        "event and risk."
    )
    out: Location = Field(description="Folder for metrics.csv, the other tables and report.html.")
    by: Annotated[list[Text], OneOrMore] = Field([], description="Column of subgroups, such as site. May be repeated.")
    covariates: Annotated[list[Text], OneOrMore] = Field(
        [], description="Clinical column to describe the cohort by, and to adjust hazard ratios for. May be repeated."
    )
    labels: Location | None = Field(
        None, description="Table with the columns of --by, --covariates or --stage, if the predictions lack them."
    )
    positive: str | None = Field(
        None, description="The positive class of two. Default: the table's own, or a usual one, or the last."
    )
    threshold: Annotated[list[Text], OneOrMore] = Field(
        [], description="CLASS=0.3, or 0.3 for the positive class: a threshold fixed beforehand. May be repeated."
    )
    thresholds_from: Location | None = Field(
        None, description="Predictions of other patients, on which Youden's and the triage thresholds are fixed."
    )
    refit_youden: bool = Field(False, description="Also fit Youden's thresholds to these cases, as the paper does.")
    ppv: float | None = Field(None, gt=0, lt=1, description="Find triage thresholds whose PPV surely meets this bar.")
    npv: float | None = Field(None, gt=0, lt=1, description="Find triage thresholds whose NPV surely meets this bar.")


class CompareConfig(OrderOptions, PatientOptions, PermutationOptions, IntervalOptions, ClusterOptions):
    positional = "predictions"
    tables = ("comparisons",)
    predictions: Annotated[list[Location], OneOrMore] = Field(description="Two or more tables of predictions.")
    out: Location = Field(description="Folder for comparisons.csv and report.html.")
    metric: Annotated[list[Metric], OneOrMore] = Field(
        [], description="Metric to compare, named as in metrics.csv. May be repeated. Default: the headline one."
    )
    against_first: bool = Field(False, description="Compare the first table with each other one, not every pair.")
    independent: bool = Field(False, description="The tables are of different cohorts, not of the same samples.")
    wilcoxon: bool = Field(
        False, description="Add the paper's Wilcoxon test on replicates. It is not a test on patients."
    )


class AnalyseConfig(PermutationOptions):
    positional = "reads"
    tables = ("results", "reader_points")
    reads: Location = Field(description="Table of reader, case, condition, diagnosis and truth, with a row per read.")
    out: Location = Field(description="Folder for results.csv and report.html.")


class AssignConfig(SeedOptions):
    positional = "readers"
    tables = ("allocation", "schedule")
    readers: Location = Field(description="Table with a reader column, and optionally experience.")
    cases: Location = Field(description="Table with a case column, and optionally task.")
    out: Location = Field(description="Folder for allocation.csv, schedule.csv and report.html.")
    by: Annotated[list[Text], OneOrMore] = Field(
        [], description="Column to stratify readers by. May be repeated. Default: experience, if it is there."
    )
