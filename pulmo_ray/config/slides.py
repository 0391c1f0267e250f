"""Options of the verbs that read slides."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pulmo_ray.base.records import TissueSettings
from pulmo_ray.config.cohort import LabelOptions
from pulmo_ray.config.options import (
    CacheOptions,
    ClusterOptions,
    DeviceOptions,
    Location,
    ModelName,
    OneOrMore,
    Options,
    Text,
    TrustOptions,
)

DEFAULT_TILE_UM = 128.0


class SlideOptions(ClusterOptions, CacheOptions):
    positional = "slides"
    slides: Location = Field(
        description="A slide, a folder of slides, or a table with path and optional slide_id, mpp and mask."
    )
    mpp: float | None = Field(
        None, gt=0, description="µm per pixel, for slides that state no usable scale. For a single file it overrides."
    )
    masks: Location | None = Field(
        None, description="Folder of <slide_id>.png or .geojson masks that replace tissue finding for those slides."
    )
    mask_origin: Literal["auto", "bounds", "slide"] = Field(
        "auto",
        description="Corner from which GeoJSON masks count. auto: QuPath's from the bounds, TRIDENT's from the slide.",
    )


class TilingOptions(Options):
    tile_um: float | None = Field(
        None, ge=16, le=2048, description="Side of a tile in µm. Default: the store's or else the encoder's own."
    )
    tiling: Literal["microns", "paper"] = Field(
        "microns", description="paper cuts 256, 512 or 1024 px from level 0 by magnification, as PulmoFoundation did."
    )
    min_tissue: float = Field(0.25, gt=0, le=1, description="Least share of tissue in a tile that is kept.")
    max_hole_um: float = Field(
        200, ge=0, description="Enclosed air spaces up to this diameter count as tissue. 0 leaves them out."
    )
    keep_ink: bool = Field(False, description="Do not look for pen marks.")

    @model_validator(mode="after")
    def _one_tile_size(self) -> Self:
        if self.tiling == "paper" and self.tile_um:
            raise ValueError("--tiling paper sets the tile size itself. Leave out --tile-um.")
        return self

    @property
    def tissue(self) -> TissueSettings:
        return TissueSettings(min_tissue=self.min_tissue, max_hole_um=self.max_hole_um, keep_ink=self.keep_ink)

    def field_of_view(self, recommended: float = DEFAULT_TILE_UM) -> float | None:
        """The side of a tile in µm; None under the paper's tiling."""
        return None if self.tiling == "paper" else self.tile_um or recommended


class CheckConfig(SlideOptions, TilingOptions, LabelOptions):
    tables = ("slides", "findings")
    out: Location = Field(description="Folder for slides.csv, masks, previews and findings.")
    labels: Location | None = Field(None, description="Table of slides, patients and labels to check as well.")


class WeightsOptions(DeviceOptions):
    weights: Text | None = Field(None, description="Local file or folder with the encoders' weights.")
    compile: Literal["auto", "on", "off"] = Field(
        "auto", description="torch.compile the encoder. auto does so where the job is long enough to repay it."
    )


class EncodeOptions(SlideOptions, TilingOptions, WeightsOptions, TrustOptions):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="auto takes the fastest that agrees with float32 on real tiles."
    )


class ExtractConfig(EncodeOptions):
    tables = ("slides",)
    encoder: Annotated[list[ModelName], OneOrMore] = Field(
        min_length=1,
        description="A name from `pulmo list`, timm:<name>, hf:<repo>, module:name, or a folder. May be repeated.",
    )
    out: Location = Field(description="The feature store. Running again resumes it.")


class DownloadConfig(TrustOptions):
    positional = "models"
    models: Annotated[list[Text], OneOrMore] = Field(
        min_length=1, description="Encoders, and aggregators that have released weights."
    )
    out: Location | None = Field(
        None, description="Folder to copy them to, which --weights then takes. Default: Hugging Face's cache alone."
    )
