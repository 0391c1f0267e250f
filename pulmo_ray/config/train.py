"""Options of the verbs that fit models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pulmo_ray.config.cohort import CohortOptions, SplitOptions
from pulmo_ray.config.options import (
    CacheOptions,
    ClusterOptions,
    DeviceOptions,
    Location,
    ModelName,
    OneOrMore,
    SeedOptions,
    Text,
    TrustOptions,
)
from pulmo_ray.config.stats import EvaluateConfig, HorizonOptions, PermutationOptions

DEVELOPMENT = "development"


class FitOptions(SeedOptions):
    epochs: int = Field(25, ge=1, le=10_000, description="Most passes over the training bags, for a neural aggregator.")
    patience: int = Field(5, ge=1, description="Stop when this many epochs gain under 0.02 in validation loss.")
    select: Literal["loss", "score"] = Field(
        "loss", description="Keep the epoch with the best validation loss or, as the papers do, AUC or C-index."
    )
    learning_rate: float = Field(2e-4, gt=0, description="Adam's peak learning rate.")
    batch: int | None = Field(None, ge=1, description="Bags to an update. Default: one for each worker.")
    precision: Literal["auto", "fp32"] = Field("auto", description="auto trains in bf16 where the device has it.")


class TaskOptions(
    CohortOptions, SplitOptions, HorizonOptions, FitOptions, DeviceOptions, ClusterOptions, CacheOptions, TrustOptions
):
    positional = "store"
    repeatable = ("target",)
    target: str | None = Field(None, description="The column to predict. May be repeated, for a panel.")
    # Every target, if there are several.
    panel: list[str] = Field([], repr=False)
    store: Location = Field(description="The feature store.")
    labels: Location = Field(description="Table of slides, patients and labels: CSV, TSV, xlsx or Parquet.")
    out: Location = Field(description="Folder for predictions.csv, metrics.csv, splits.csv and model/.")
    setting: Annotated[list[Text], OneOrMore] = Field(
        [], description="NAME=VALUE: a setting of the aggregator. May be repeated."
    )
    weights: Text | None = Field(
        None, description="Local file or folder with released weights, for chief and gigapath."
    )
    positive: str | None = Field(
        None, description="The positive class of two. Default: a usual one, such as mutant, or else the last."
    )
    ppv: float | None = Field(
        None, gt=0, lt=1, description="Fix triage thresholds whose PPV on validation rows surely meets this bar."
    )
    covariates: Annotated[list[Text], OneOrMore] = Field(
        [], description="Clinical column for the clinical-only and combined baselines. May be repeated."
    )
    fuse: bool = Field(False, description="Make the model of images and --covariates the one that is scored and saved.")
    cohort: str = Field(DEVELOPMENT, description="A name for these patients, by which `predict` knows them again.")
    workers: int = Field(1, ge=1, description="Ray Train workers that share each fit. With 1, folds run side by side.")

    @model_validator(mode="before")
    @classmethod
    def _gather_targets(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(values.get("target"), list | tuple):
            return values
        targets = list(dict.fromkeys(values["target"]))
        return values | {"target": next(iter(targets), None), "panel": targets if len(targets) > 1 else []}

    @model_validator(mode="after")
    def _has_a_task(self) -> Self:
        if not self.target and not self.time:
            raise ValueError("Name the column to predict with --target, or for survival with --time.")
        if self.fuse and not self.covariates:
            raise ValueError("--fuse adds clinical data to the images. Name its columns with --covariates.")
        return self


class TrainConfig(TaskOptions):
    tables = ("predictions", "metrics", "splits", "history", "unmatched", "baselines", "comparisons", "panel")
    aggregator: ModelName = Field("auto", description="A name from `pulmo list`, or module:name.")
    encoder: ModelName | None = Field(None, description="Whose features to use. Default: the store's only encoder.")


class SweepConfig(TaskOptions, PermutationOptions):
    tables = (*TrainConfig.tables, *EvaluateConfig.tables, "leaderboard", "selection", "tripod")
    aggregator: Annotated[list[ModelName], OneOrMore] = Field(
        ["auto"], min_length=1, description="A name from `pulmo list`, or module:name. May be repeated."
    )
    encoder: Annotated[list[ModelName], OneOrMore] = Field(
        [], description="Whose features to use. May be repeated. Default: all in the store."
    )
    space: Annotated[list[Text], OneOrMore] = Field(
        [],
        description="NAME=A,B: values to try of learning_rate, epochs, patience, batch, select or an aggregator's "
        "setting. May be repeated.",
    )
    samples: int | None = Field(
        None, ge=1, description="Try only this many random points of the space for each encoder and aggregator."
    )
    prune: int | None = Field(
        None, ge=1, description="After this many epochs, go on with only the best third of configurations in each fold."
    )
    by: Annotated[list[Text], OneOrMore] = Field([], description="Column of subgroups, such as site. May be repeated.")
    track: Annotated[list[Literal["mlflow", "wandb"]], OneOrMore] = Field(
        [], description="Also log each trial to mlflow or wandb. May be repeated."
    )
