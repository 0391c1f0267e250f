"""Options of pretraining."""

from typing import Literal, Self

from pydantic import Field, model_validator

from pulmo_ray.config.options import IdOptions, Location, SeedOptions, Text
from pulmo_ray.config.slides import SlideOptions, TilingOptions, WeightsOptions

LORA_RANK, LORA_ALPHA = 8, 16


class DinoOptions(SeedOptions):
    steps: int = Field(ge=0, le=100_000_000, description="Number of updates. The paper made 687,500.")
    batch: int = Field(384, ge=2, le=65_536, description="Tiles to an update, over all workers.")
    learning_rate: float | None = Field(
        None, gt=0, description="AdamW's peak rate. Default: 7.5e-4 at a batch of 384, scaled by the root of the batch."
    )
    prototypes: int = Field(65_536, ge=2, le=2**20, description="Outputs of the DINO head.")
    precision: Literal["auto", "fp32"] = Field("auto", description="auto trains in bf16 where the device has it.")


class PretrainConfig(DinoOptions, SlideOptions, TilingOptions, WeightsOptions, IdOptions):
    tables = ("history", "slides")
    slides: Location = Field(description="Slides or plain patches: a file, a folder, or a table with a path column.")
    encoder: Text = Field(description="The ViT to adapt: a name from `pulmo list`, timm:<name>, or a folder.")
    out: Location = Field(description="The adapter folder, which --encoder accepts. Running again resumes it.")
    workers: int = Field(1, ge=1, description="Ray Train workers, each with a GPU where there are any.")
    exclude: Location | None = Field(None, description="Table of the patients, or slides, to keep out.")
    slide_table: Location | None = Field(None, description="Table of slides and their patients, for --exclude.")
    tiles_per_slide: int | None = Field(None, ge=1, description="Take at most this many random tiles of a slide.")
    tiles: Location | None = Field(None, description="Folder for the tile shards, to share them. Default: OUT/tiles.")
    patches: bool = Field(False, description="Every file is one tile. PNG and JPEG files without a scale are anyway.")

    @model_validator(mode="after")
    def _a_tile_each(self) -> Self:
        if self.workers > self.batch:
            raise ValueError(f"--batch {self.batch} cannot be shared among {self.workers} workers.")
        return self
