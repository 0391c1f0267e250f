"""Options that turn a spreadsheet into a task, and the task into folds."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pulmo_ray.config.options import IdOptions, Location, OneOrMore, SeedOptions, Text, flag

# Of a fold's training patients; and beside a hold-out, of all patients.
VALIDATION_SHARE, HOLDOUT_VALIDATION = 0.2, 0.1


class LabelOptions(IdOptions):
    target: str | None = Field(None, description="The column of classes to predict.")
    classes: Annotated[list[Text], OneOrMore] = Field(
        [], description="A class to keep, or NAME=A,B to merge labels. May be repeated; labels not named are dropped."
    )
    time: str | None = Field(None, description="For survival, in place of --target: the column of follow-up times.")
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

    @model_validator(mode="after")
    def _one_task(self) -> Self:
        for first, second in [("target", "time"), ("event", "censored"), ("classes", "time")]:
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"Give {flag(first)} or {flag(second)}, not both.")
        for name in ("event", "censored", "last_contact"):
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
