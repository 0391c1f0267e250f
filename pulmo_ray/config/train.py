"""Options of the verbs that fit models."""

from typing import Literal

from pydantic import Field

from pulmo_ray.config.options import CacheOptions, ClusterOptions, DeviceOptions, Location, Options


class IdOptions(Options):
    slide_col: str | None = Field(None, description="Column of slide ids. Default: slide_id, or a name like it.")
    patient_col: str | None = Field(None, description="Column of patient ids. Default: patient_id, or a name like it.")


class FitOptions(Options):
    epochs: int = Field(25, ge=1, le=10_000, description="Most passes over the training bags.")
    patience: int = Field(10, ge=1, description="Stop after this many epochs without a better validation score.")
    learning_rate: float = Field(2e-4, gt=0, description="Adam's peak learning rate.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides the splits, the initial weights and the order of bags.")
    precision: Literal["auto", "fp32"] = Field("auto", description="auto trains in bf16 where the device has it.")


class TrainConfig(IdOptions, FitOptions, DeviceOptions, ClusterOptions, CacheOptions):
    positional = "store"
    store: Location = Field(description="The feature store.")
    labels: Location = Field(description="Table of slides, patients and labels: CSV, TSV, xlsx or Parquet.")
    target: str = Field(description="The column to predict.")
    out: Location = Field(description="Folder for predictions.csv, metrics.csv, splits.csv and model/.")
    aggregator: str = Field("abmil", description="A name from `pulmo list`.")
    encoder: str | None = Field(None, description="Whose features to use. Default: the store's only encoder.")
    positive: str | None = Field(None, description="The positive class of two. Default: the last by name.")
    bag: Literal["row", "patient"] = Field("row", description="One bag for each table row, or for each patient.")
    folds: int = Field(5, ge=2, le=100, description="Number of cross-validation folds.")


class DemoConfig(Options):
    out: Location = Field("pulmo-demo", validate_default=True, description="Folder for the cohort and the results.")
