"""Options of the verbs that move features in and out of a store."""

from typing import Literal

from pydantic import Field

from pulmo_ray.config.options import Location, Options


class ImportConfig(Options):
    positional = "folder"
    tables = ("slides",)
    folder: Location = Field(description="Features of tiles or of whole slides, from TRIDENT, CLAM, PrePATH or STAMP.")
    encoder: str = Field(description="The name to store them under.")
    out: Location = Field(description="The feature store.")
    mpp: float | None = Field(
        None, gt=0, description="µm per level-0 pixel of the slides. STAMP's coordinates are kept only with it."
    )
    scales: Location | None = Field(None, description="Table of slide_id and mpp, where slides differ in scale.")


class ExportConfig(Options):
    positional = "store"
    store: Location = Field(description="The feature store.")
    out: Location = Field(description="Folder for features_<encoder>/<slide_id>.h5.")
    encoder: str | None = Field(None, description="The encoder to export. Default: all of them.")
    layout: Literal["trident", "clam", "table"] = Field(
        "trident",
        description="clam writes pt_files/ and h5_files/, for CLAM to train on. table writes each slide's mean "
        "feature as a row of slides_<encoder>.parquet.",
    )
