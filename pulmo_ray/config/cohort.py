"""Options that turn a spreadsheet into a task, and the task into folds."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pulmo_ray.config.options import IdOptions, Location, OneOrMore, SeedOptions, Text, flag

# Of a fold's training patients; and beside a hold-out, of all patients.
VALIDATION_SHARE, HOLDOUT_VALIDATION = 0.2, 0.1
_OF_TARGET, _OF_TIME = ("kind", "classes", "order"), ("start", "event", "censored", "last_contact")
# The options that say what is predicted.
OUTCOME_OPTIONS = ("target", *_OF_TARGET, "time", *_OF_TIME)


class LabelOptions(IdOptions):
    target: str | None = Field(None, description="The column to predict.")
    kind: Literal["classification", "ordinal", "regression"] | None = Field(
        None, description="What --target is: classification, ordinal or regression. Default: classes."
    )
    classes: Annotated[list[Text], OneOrMore] = Field(
        [],
        description="A class to keep; NAME=A,B to merge labels; or NAME=<30, NAME=30-49, NAME=>=50 to cut a number. "
        "May be repeated; labels not named are dropped.",
    )
    order: Annotated[list[Text], OneOrMore] = Field([], description="The classes from lowest to highest: A,B,C.")
    time: str | None = Field(None, description="For survival, in place of --target: the column of follow-up times.")
    start: str | None = Field(None, description="Column of the dates that time runs from, if --time holds dates.")
    event: str | None = Field(None, description="Column in which 1 means an event; or COLUMN=VALUE for another value.")
    censored: str | None = Field(None, description="Column in which 1 means censored; or COLUMN=VALUE.")
    last_contact: str | None = Field(None, description="Column of times for those alive, if --time has only deaths.")
    where: Annotated[list[Text], OneOrMore] = Field(
        [], description="Keep rows where COLUMN=A,B, COLUMN!=A or COLUMN>=50 (also >, <, <=). May be repeated."
    )
    slide_table: Location | None = Field(
        None, description="Table of slides and their patients, if --labels has no slides."
    )
    sample_type: Literal["diagnostic", "frozen", "normal", "all"] | None = Field(
        None,
        description="Which TCGA slides to use: diagnostic, frozen, normal or all. Needed if a patient has several.",
    )
    bag: Literal["row", "patient"] = Field("row", description="One bag for each table row, or for each patient.")

    @property
    def outcome(self) -> str | None:
        """The column that names what is predicted."""
        return self.target or self.time

    @property
    def outcome_columns(self) -> list[str]:
        """The names of the columns that the outcome is read from."""
        events = [text.partition("=")[0] for text in (self.event, self.censored) if text]
        return [name for name in (self.target, self.time, self.last_contact, self.start, *events) if name]

    @property
    def time_label(self) -> str | None:
        """What an axis of time is called. A column's name mostly tells its unit."""
        return f"days from {self.start}" if self.start else self.time

    @model_validator(mode="after")
    def _one_task(self) -> Self:
        for first, second in [("target", "time"), ("event", "censored"), *((name, "time") for name in _OF_TARGET)]:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"Give {flag(first)} or {flag(second)}, not both.")
        for name in _OF_TIME:
            if getattr(self, name) and not self.time:
                raise ValueError(f"{flag(name)} is for survival, and needs --time.")
        return self


class CohortOptions(LabelOptions):
    labels: Location | None = Field(None, description="Table of slides, patients and labels.")
    transductive: bool = Field(
        False, description="Allow testing on patients whose slides the encoder saw in pretraining. Results say so."
    )


class SplitOptions(SeedOptions):
    folds: int = Field(5, ge=2, le=100, description="Number of cross-validation folds.")
    holdout: float | None = Field(None, ge=0.05, le=0.5, description="Test once, on this share: 0.2 gives 70/10/20.")
    holdout_by: str | None = Field(None, description="Column, such as site, whose values each stay in one test fold.")
    splits: Location | None = Field(None, description="Your own split: a table, STAMP's JSON, or a folder of CLAM's.")

    @model_validator(mode="after")
    def _one_design(self) -> Self:
        given = [flag(name) for name in ("holdout", "holdout_by", "splits") if getattr(self, name)]
        given += ["--folds"] if "folds" in self.model_fields_set and not self.holdout_by else []
        if len(given) > 1:
            raise ValueError(f"Give {given[0]} or {given[1]}, not both.")
        return self
