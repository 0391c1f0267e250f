"""The work of the commands on arrays, in this process. Nothing here starts Ray."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pulmo_ray.base import storage
from pulmo_ray.base.allocation import usable_cpus
from pulmo_ray.base.errors import InputError, SlideError, format_list, suggest
from pulmo_ray.base.gpus import usable_device
from pulmo_ray.base.plug_ins import name_of, trusting_hub
from pulmo_ray.base.records import Bag, Recipe, Transform
from pulmo_ray.config.predict import PredictConfig
from pulmo_ray.config.slides import EncodeOptions
from pulmo_ray.encoders.resolve import Encoder, resolve_encoders
from pulmo_ray.features.ledger import failed_slides
from pulmo_ray.features.shard import read_shard
from pulmo_ray.features.store import Store
from pulmo_ray.inference.models import TrainedModel, read_models
from pulmo_ray.inference.stores import select_shards

if TYPE_CHECKING:
    from pulmo_ray.encoders.embedder import Embedder

PathLike = str | os.PathLike[str]
Device = Literal["auto", "cpu", "cuda"]
Tiles = NDArray[np.uint8]
Corners = NDArray[np.int64]
Features = NDArray[np.float32]
_TILES_AT_ONCE = 512


def iter_tiles(slide: PathLike, *, batch: int = 256, **options: Any) -> Iterator[tuple[Tiles, Corners]]:
    """Yield what `read_tiles` gives, up to `batch` tiles at a time."""
    from pulmo_ray.slides.grid import tile_geometry
    from pulmo_ray.slides.opened import opened
    from pulmo_ray.slides.sources import find_slides
    from pulmo_ray.slides.tiles import decoded_in_order

    config = EncodeOptions.parse({"slides": slide, **options})
    sources, _ = find_slides(config)
    if len(sources) > 1 or batch < 1:
        raise InputError(f"Give one slide, and a batch of 1 or more. {config.slides} holds {len(sources):,} slides.")
    try:
        with opened(sources[0], config.tissue, config.cache_gb) as found:
            grid = found.grid(*tile_geometry(found.slide, found.scale[0], config.field_of_view(), Transform().resize))
            for rows, tiles in decoded_in_order(found.slide, grid, batch):
                if tiles:
                    yield np.stack(tiles), np.column_stack([grid.x[rows], grid.y[rows]])
    except SlideError as error:
        raise InputError(f"{config.slides}: {error}.") from error


def read_tiles(slide: PathLike, **options: Any) -> tuple[Tiles, Corners]:
    """Read the tiles that `extract` takes from a slide.

    Args:
        slide: Its path, also in a bucket.
        options: Those of `extract`, such as `tile_um` (128), `mpp`, `masks` and `min_tissue`.

    Returns:
        Tiles [n, side, side, 3] in raster order, not yet resized, and their corners [n, 2] as x and y at level 0.
    """
    parts = list(iter_tiles(slide, batch=_TILES_AT_ONCE, **options))
    if not parts:
        return np.zeros((0, 256, 256, 3), np.uint8), np.zeros((0, 2), np.int64)
    return np.concatenate([tiles for tiles, _ in parts]), np.concatenate([corners for _, corners in parts])


@lru_cache(2)
def _embedder(encoder: "_Known", device: str, precision: str) -> "Embedder":
    from pulmo_ray.encoders.embedder import Embedder

    return Embedder(encoder.encoder, device, precision)


@dataclass(frozen=True)
class _Known:
    """An encoder that is known again by its name, weights and transform."""

    key: tuple[str, str, Transform]
    encoder: Encoder = field(compare=False)


def embed(
    tiles: ArrayLike,
    encoder: PathLike | Callable[..., Any],
    *,
    weights: PathLike | None = None,
    device: Device = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    trust_remote_code: bool = False,
) -> Features:
    """Encode tiles as `extract` does. The last two encoders stay loaded.

    Args:
        tiles: RGB uint8 [n, side, side, 3], of any side.
        encoder: What `--encoder` takes, or a `torch.nn.Module` from normalised images [b, 3, 224, 224] to [b, d].

    Returns:
        Features [n, d], rounded to float16 as in a store.
    """
    import torch

    from pulmo_ray.base.devices import prepare_process
    from pulmo_ray.slides.tiles import resized

    pixels = np.asarray(tiles)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3 or pixels.shape[1] != pixels.shape[2]:
        raise InputError(f"Tiles must be uint8 [n, side, side, 3], and these are {pixels.dtype} {list(pixels.shape)}.")
    EncodeOptions.parse({"slides": ".", "device": device, "precision": precision})
    with trusting_hub(trust_remote_code):
        [found] = resolve_encoders([os.fspath(name_of(encoder))], os.fspath(weights) if weights else None)
    transform = found.spec.transform
    prepare_process(min(torch.get_num_threads(), usable_cpus()))
    run = _embedder(_Known((found.spec.name, found.digest, transform), found), usable_device(device), precision)
    if not len(pixels):
        return np.zeros((0, found.spec.width or 0), np.float32)
    parts = (pixels[start : start + _TILES_AT_ONCE] for start in range(0, len(pixels), _TILES_AT_ONCE))
    return np.concatenate([run(resized(part, transform, precision == "fp32")) for part in parts], dtype=np.float32)


def load_features(store: PathLike, slide_id: str, encoder: PathLike | None = None) -> tuple[Features, Corners | None]:
    """Read a slide's features [n, d] and its tiles' corners [n, 2], which imported features may lack.

    `encoder` is needed only if the store has several.
    """
    url = storage.absolute(os.fspath(store))
    found = select_shards(url, [os.fspath(name_of(encoder))] if encoder else [])
    if len(found) > 1:
        raise InputError(f"{url} has the features of {format_list(found, 10)}. Choose one with `encoder`.")
    [(name, files)] = found.items()
    if slide_id not in files or slide_id in failed_slides(Store(url), name):
        hint = "Its last extraction failed." if slide_id in files else suggest(str(slide_id), files)
        raise InputError(f"{url} has no features of the slide '{slide_id}'. {hint}")
    try:
        shard = read_shard(files[slide_id].url)
    except SlideError as error:
        raise InputError(f"{error}.") from error
    return shard.embeddings.astype(np.float32), shard.corners


@dataclass(frozen=True)
class Prediction:
    """What a model makes of one bag.

    Attributes:
        row: The columns of `predict`'s table, such as `call`, `prob_<class>`, `risk` or `prediction`.
        probabilities: [classes], in the order of the model's `classes`. None for survival and for numbers.
        attention: [n], in the order of the tiles that were given, if the aggregator has any.
        tumour: [n], each tile's probability of tumour, if the aggregator looks for foci.
        embedding: [d], the mean of the tiles' features, weighted by any attention.
    """

    row: dict[str, Any]
    probabilities: NDArray[np.float64] | None
    attention: NDArray[np.float64] | None
    tumour: NDArray[np.float64] | None
    embedding: Features

    @property
    def call(self) -> str | None:
        return self.row.get("call")


class LoadedModel:
    """A trained model, from `load_model`. Call it on a slide's features.

    Attributes:
        classes: Its classes, if it has any.
        recipe: How its features must be made, with their `encoder` and `tile_um`. Arrays cannot be checked for that.
    """

    def __init__(self, model: TrainedModel, device: str) -> None:
        from pulmo_ray.mil import model as networks

        self._model = model
        self._folds = [networks.load_model(model.card, data, model.url).to(device) for data in model.folds.values()]
        self.classes: tuple[str, ...] = model.card.classes
        self.recipe: Recipe = model.card.recipe

    def _bag(self, features: np.ndarray, xy: ArrayLike | None, tile_px: int | None) -> tuple[Bag, np.ndarray]:
        """Make a bag as a store would hold it, in raster order. Also return which tile each of its rows is."""
        if features.ndim != 2 or not len(features) or features.shape[1] != self._model.card.width:
            raise InputError(f"The model takes features [n, {self._model.card.width}], not {list(features.shape)}.")
        with np.errstate(over="ignore"):
            stored = features.astype(np.float16)
        if not np.isfinite(stored).all():
            raise InputError("Some features are NaN, infinite, or too large for float16.")
        if xy is None:
            return Bag(stored), np.arange(len(stored))
        if (corners := np.asarray(xy).astype(np.int64)).shape != (len(stored), 2):
            raise InputError(f"xy must be [{len(stored)}, 2], and is {list(corners.shape)}.")
        order, steps = np.lexsort(corners.T), np.concatenate([np.diff(np.unique(axis)) for axis in corners.T])
        side = tile_px or int(np.gcd.reduce(corners.ravel()))
        if not tile_px and len(steps) and 2 * side < steps.min():  # They are not on a grid from the origin.
            side = int(steps.min())
        return Bag(stored[order], (corners[order] // max(side, 1)).astype(np.int32), self.recipe.tile_um), order

    def __call__(self, features: ArrayLike, xy: ArrayLike | None = None, *, tile_px: int | None = None) -> Prediction:
        """Predict from features [n, d] and the tiles' corners [n, 2]. `tile_px` is by default their grid's step."""
        from pulmo_ray.inference.results import answer_table
        from pulmo_ray.inference.scoring import distance_of
        from pulmo_ray.mil.model import ensemble

        bag, order = self._bag(np.asarray(features), xy, tile_px)
        reading, given = ensemble(self._folds, bag), np.argsort(order)
        sample = pd.DataFrame({"sample_id": [""], "patient_id": [""]})
        table = answer_table(
            self._model, sample, [reading.outputs], [reading.focus_mm], [distance_of(self._model, bag)]
        )
        attention, tumour = (None if own is None else own[given] for own in (reading.attention, reading.tumour))
        return Prediction(
            row=table.drop(columns=list(sample)).iloc[0].to_dict(),
            probabilities=reading.outputs if self.classes else None,
            attention=attention,
            tumour=tumour,
            embedding=np.average(np.asarray(features), axis=0, weights=attention).astype(np.float32),
        )


def load_model(
    folder: PathLike,
    *,
    fold: int | None = None,
    aggregator: str | Callable[..., Any] | None = None,
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> LoadedModel:
    """Load the model of a run: the mean of its folds, or one `fold`. A plug-in must be given as `aggregator`."""
    options: dict[str, Any] = {"model": folder, "fold": fold, "aggregator": aggregator or [], "device": device}
    with trusting_hub(trust_remote_code):
        models = read_models(PredictConfig.parse(options | {"slides": ".", "out": "."}))
    if len(models) > 1:
        raise InputError(f"{folder} is a panel. Load one of its models: {format_list(m.url for m in models)}.")
    return LoadedModel(models[0], usable_device(device))
