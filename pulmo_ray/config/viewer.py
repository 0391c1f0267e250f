"""Options of the verbs that serve pages to a browser."""

from typing import Annotated

from pydantic import Field

from pulmo_ray.config.options import CacheOptions, Location, OneOrMore, Text


class ServerOptions(CacheOptions):
    mpp: float | None = Field(None, gt=0, description="µm per pixel, for slides that state no usable scale.")
    port: int | None = Field(None, ge=0, lt=2**16, description="Default: 8750, or any free port if that is taken.")
    host: Text = Field("127.0.0.1", description="Address to listen on. 0.0.0.0 lets other machines connect.")
    url: str | None = Field(
        None, pattern=r"^https?://[\w.\[]", description="The address that people type, if a proxy stands in between."
    )


class ViewConfig(ServerOptions):
    positional = "folder"
    folder: Location = Field(description="Slides, or any folder that pulmo wrote.")
    slides: Location | None = Field(None, description="The slides or their feature store, if they have moved.")
    masks: Location | None = Field(
        None, description="Folder in which to keep corrected tissue masks. Default: beside each slide."
    )
    notes: Location | None = Field(None, description="CSV file for review notes. Default: review_notes.csv in FOLDER.")


class ServeConfig(ServerOptions):
    positional = "schedule"
    tables = ("reads", "links")
    schedule: Location = Field(description="The schedule.csv of `pulmo readers assign`, or its folder.")
    slides: Location = Field(description="A folder of slides, or a table with a path column.")
    cases: Location = Field(description="Table with case and truth, and optionally task and slide_id.")
    predictions: Annotated[list[Location], OneOrMore] = Field(
        min_length=1, description="The model's predictions.csv for the cases. May be repeated, one for each task."
    )
    period: int = Field(ge=1, le=2, description="The period that is being read: 1 or 2.")
    out: Location = Field(description="Folder for the answers, reads.csv and links.csv. Use one for both periods.")
    washout_days: float = Field(
        28, ge=0, le=3650, description="Days from a reader's last answer in period 1 until period 2 opens for them."
    )
