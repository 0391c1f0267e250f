"""Options of the verbs that use a frozen model."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pulmo_ray.config.cohort import CohortOptions
from pulmo_ray.config.options import Location, ModelName, OneOrMore, Options, Text
from pulmo_ray.config.slides import EncodeOptions
from pulmo_ray.config.stats import StageOptions


class PredictConfig(EncodeOptions, CohortOptions, StageOptions):
    tables = ("predictions", "timings", "slides", "stages")
    slides: Location = Field(description="A slide, a folder of slides, a table with a path column, or a feature store.")
    model: Annotated[list[Location], OneOrMore] = Field(
        min_length=1, description="The model folder of a run, or a panel's folder. May be repeated."
    )
    out: Location = Field(description="Folder for predictions.csv, timings.csv, heatmaps and report.html.")
    fold: int | None = Field(None, ge=0, description="Use this fold's model alone. Default: the mean of all.")
    labels: Location | None = Field(
        None, description="Table of slides, patients and labels, for external validation: bags are made as in training."
    )
    cohort: str | None = Field(
        None,
        description="Name of these patients' cohort. Give one other than the model's if their ids merely coincide.",
    )
    encoder: ModelName | None = Field(
        None, description="The encoder, if it is a plug-in, its folder has moved, or its features were imported."
    )
    aggregator: Annotated[list[ModelName], OneOrMore] = Field(
        [], description="module:name of a model's aggregator, if that is a plug-in. May be repeated."
    )
    assume_recipe: bool = Field(
        False, description="Take the unknown parts of imported features' recipe to be the same on both sides."
    )
    no_heatmaps: bool = Field(False, description="Write the tables alone.")
    watch: bool = Field(False, description="Keep running, and answer each new slide in SLIDES.")
    settle: float = Field(5, ge=0, description="With --watch: seconds for which a file must not have changed.")
    until_idle: float | None = Field(None, ge=0, description="With --watch: stop after this many seconds without work.")

    @model_validator(mode="after")
    def _watching(self) -> Self:
        if self.watch and (self.labels or self.stage):
            raise ValueError("--watch answers slides one by one, as they come. Leave out --labels and --stage.")
        if not self.watch and self.until_idle is not None:
            raise ValueError("--until-idle needs --watch.")
        return self


class ConvertConfig(Options):
    positional = "head"
    head: Location = Field(description="A released ABMIL checkpoint of PulmoFoundation.")
    out: Location = Field(description="The model folder to write.")
    classes: Annotated[list[Text], OneOrMore] = Field(
        [],
        description="The classes in the order of the head's outputs, repeated or joined by commas. Default: 0, 1, ...",
    )
    positive: str | None = Field(None, description="The positive class of two. Default: a usual one, or the last.")
    survival: bool = Field(False, description="The head's four outputs are hazards, not classes.")
    encoder: str = Field("pulmofoundation", description="The catalogue encoder that the head was trained on.")
