"""Options of the verbs that fit models."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pulmo_ray.config.cohort import LabelOptions, SplitOptions
from pulmo_ray.config.options import (
    CacheOptions,
    ClusterOptions,
    DeviceOptions,
    Location,
    OneOrMore,
    Options,
    SeedOptions,
    Text,
)


class FitOptions(SeedOptions):
    epochs: int = Field(25, ge=1, le=10_000, description="Most passes over the training bags.")
    patience: int = Field(5, ge=1, description="Stop when this many epochs gain under 0.02 in validation loss.")
    select: Literal["loss", "score"] = Field(
        "loss", description="Keep the epoch with the best validation loss or, as the papers do, AUC or C-index."
    )
    learning_rate: float = Field(2e-4, gt=0, description="Adam's peak learning rate.")
    batch: int | None = Field(None, ge=1, description="Bags to an update. Default: one for each worker.")
    precision: Literal["auto", "fp32"] = Field("auto", description="auto trains in bf16 where the device has it.")


class TrainConfig(LabelOptions, SplitOptions, FitOptions, DeviceOptions, ClusterOptions, CacheOptions):
    positional = "store"
    tables = ("predictions", "metrics", "splits", "history", "unmatched")
    store: Location = Field(description="The feature store.")
    labels: Location = Field(description="Table of slides, patients and labels: CSV, TSV, xlsx or Parquet.")
    out: Location = Field(description="Folder for predictions.csv, metrics.csv, splits.csv and model/.")
    aggregator: str = Field("abmil", description="A name from `pulmo list`.")
    setting: Annotated[list[Text], OneOrMore] = Field(
        [], description="NAME=VALUE: a setting of the aggregator. May be repeated."
    )
    weights: Text | None = Field(None, description="Local file with the released weights, for chief and gigapath.")
    encoder: str | None = Field(None, description="Whose features to use. Default: the store's only encoder.")
    positive: str | None = Field(None, description="The positive class of two. Default: the last by name.")
    workers: int = Field(1, ge=1, description="Ray Train workers that share each fit. With 1, folds run side by side.")

    @model_validator(mode="after")
    def _has_a_task(self) -> Self:
        if not self.target and not self.time:
            raise ValueError("Name the column to predict with --target, or for survival with --time.")
        return self


class DemoConfig(Options):
    out: Location = Field("pulmo-demo", validate_default=True, description="Folder for the cohort and the results.")
