"""The records that pass between packages and into stored files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.names import is_file_name

if TYPE_CHECKING:
    import numpy as np


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Transform(Record):
    """Resize a tile to `resize` px, crop its centre to `size` px, and normalise."""

    size: int = 224
    resize: int = 224
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)


# It rises whenever the same slide and settings may give other tiles.
TISSUE_METHOD = 2


class TissueSettings(Record):
    """How tissue is found.

    `method` is the version of the tissue finder. It is recorded, but features of two versions may be mixed.
    """

    method: int = TISSUE_METHOD
    min_tissue: float
    max_hole_um: float
    keep_ink: bool

    @property
    def unversioned(self) -> "TissueSettings":
        return self.model_copy(update={"method": 1})


class Recipe(Record):
    """Everything that decides what a feature means. Imported features leave what is unknown as None."""

    encoder: str
    weights: str | None = None
    transform: Transform | None = None
    pooling: str | None = None
    tiling: Literal["microns", "paper"] | None = None
    tile_um: float | None = None
    tissue: TissueSettings | None = None
    pretrained: bool = False  # By `pulmo pretrain`. The store then holds the slides that it saw.
    imported_from: str | None = None
    imported_width: int | None = None
    revision: int | None = None  # Of the encoder's row in the catalogue, from its second on.
    # A hash of the weights' tensors, which unlike that of their file is the same in any copy.
    tensors: str | None = None

    @field_validator("encoder")
    @classmethod
    def _names_a_folder(cls, encoder: str) -> str:
        if not is_file_name(encoder):
            raise ValueError(f"'{encoder}' cannot name a folder")
        return encoder

    @property
    def unversioned(self) -> "Recipe":
        """The recipe as it is compared: without the version of the tissue finder, or the second hash of its weights."""
        return self.model_copy(update={"tissue": self.tissue and self.tissue.unversioned, "tensors": None})

    def has_weights_of(self, other: "Recipe") -> bool:
        return bool(self.weights) and (self.weights == other.weights or (self.tensors or "") == other.tensors)

    def naming_weights_as(self, other: "Recipe | None") -> "Recipe":
        """Take the other's hash for the weights, if they are the same weights in another file."""
        return self.model_copy(update={"weights": other.weights}) if other and self.has_weights_of(other) else self

    @property
    def is_unknown(self) -> bool:
        """Whether the features were imported without word of the weights that made them."""
        return bool(self.imported_from) and not self.weights

    def require_same(self, other: "Recipe", where: str, remedy: str) -> None:
        """Refuse to mix features: `other`, found at `where`, must have been made in the same way."""
        if self != other and self.unversioned != (compared := other.naming_weights_as(self).unversioned):
            ours, theirs = self.unversioned.model_dump(), compared.model_dump()
            # Between imported and extracted features every field differs, and the origin says it all.
            fields = ["imported_from"] if self.imported_from != other.imported_from else list(ours)
            changes = "; ".join(text for name in fields for text in _differences(name, ours[name], theirs[name]))
            raise InputError(f"{where} holds features of another recipe: {changes}. {remedy}")


def with_tile_size_of(known: Recipe, imported: Recipe) -> Recipe:
    """Give imported features a known tile size that is within 5% of theirs, which a rounded magnification gave."""
    if imported.is_unknown and known.tile_um and imported.tile_um and abs(imported.tile_um / known.tile_um - 1) <= 0.05:
        return imported.model_copy(update={"tile_um": known.tile_um})
    return imported


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours:
            yield from _differences(f"{name}.{key}", ours[key], theirs[key])
    elif ours != theirs:
        yield f"{name} is {theirs} there, not {ours}"


Probability = Annotated[float, Field(ge=0, le=1)]


class DecisionRule(Record):
    """How one model's outputs become calls.

    Attributes:
        thresholds: For a class, the probability from which it is called. For survival, the `risk` above which
            it is high. Without any, the likeliest class is called, and a risk gets no call.
        triage: For a class, the probability from which a case is cleared without review.
        risk_offset: What is subtracted from each raw risk.
        horizon: A time by which the chance of an event is `1 - exp(-exp(log_hazard + risk_slope * risk))`.
    """

    thresholds: dict[str, FiniteFloat] = {}
    triage: dict[str, Probability] = {}
    risk_offset: FiniteFloat = 0.0
    horizon: FiniteFloat | None = None
    log_hazard: FiniteFloat = 0.0
    risk_slope: FiniteFloat = 0.0


class Term(Record):
    """One column of a clinical model's design.

    For a number it is `(value - centre) * gain`, and 0 where that is missing. With a `level`, it is 1 for that
    category; the empty level stands for a missing number.
    """

    column: str
    level: str | None = None
    centre: FiniteFloat = 0.0
    gain: FiniteFloat = 1.0


class Fusion(Record):
    """How one fold adds clinical data to its images: `image_weight * scores + design @ weight + bias`."""

    image_weight: FiniteFloat
    terms: list[Term]
    weight: list[list[FiniteFloat]]
    bias: list[FiniteFloat]


# From this share of ink in a slide's ink and tissue, it counts as marked.
INKED = 0.01


class Origin(Record):
    """What a slide's features depend on besides the recipe: SHA-256 of the slide and of its mask, and its scale."""

    fingerprint: str
    mask: str | None = None
    mpp: float | None = None


class ShardInfo(Origin):
    """The metadata of one slide's features. Lengths are in level-0 pixels."""

    format: int = 1
    slide_id: str
    recipe: Recipe
    tiles: int
    dropped_tiles: int = 0
    mpp_source: str | None = None
    tile_px: int | None = None
    level: int | None = None
    width: int | None = None
    height: int | None = None
    bounds: tuple[int, int, int, int] | None = None
    scanner: str | None = None
    reader: str | None = None
    precision: str | None = None
    # Other hashes by which the slide is known: of its features, and of the file that exported features came from.
    aliases: tuple[str, ...] = Field((), exclude=True)
    # Where the slide was, so that a changed slide can be told from a namesake without the ledger.
    source: str = Field("", exclude=True)

    @property
    def tile_um(self) -> float | None:
        """The side of a tile: as it was cut, or else as the recipe has it."""
        return self.tile_px * self.mpp if self.tile_px and self.mpp else self.recipe.tile_um

    @property
    def origin(self) -> Origin:
        return Origin(fingerprint=self.fingerprint, mask=self.mask, mpp=self.mpp)


class PretrainingSlides(Record):
    """Slides that an encoder saw in pretraining, or must not see: their ids, contents and TCGA patients."""

    slides: frozenset[str] = frozenset()
    fingerprints: frozenset[str] = frozenset()
    barcodes: frozenset[str] = frozenset()

    def __or__(self, other: "PretrainingSlides") -> "PretrainingSlides":
        return PretrainingSlides(**{name: ours | getattr(other, name) for name, ours in self})

    def as_lists(self) -> dict[str, list[str]]:
        return {name: sorted(values) for name, values in self}


@dataclass(frozen=True)
class Bag:
    """A sample's `embeddings` [N, D] and, where they are known, its tiles' `cells` [N, 2] (column and row) and side."""

    embeddings: "np.ndarray"
    cells: "np.ndarray | None" = None
    tile_um: float | None = None
