"""Read the feature files of TRIDENT, CLAM, PrePATH and STAMP."""

import io
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, SlideError, format_list
from pulmo_ray.base.names import base_name, require_utf8, slide_id_of
from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.base.spelling import key_of
from pulmo_ray.base.storage import File
from pulmo_ray.features.export import EXPORTED_FROM, RECIPE
from pulmo_ray.features.shard import Shard, digest_of

MAX_BYTES, _MOST_COMPRESSION = 8 * 2**30, 1000
_NOT_FEATURES, _OF_SLIDES = ("masks", "stitches"), "slide_features"


@dataclass(frozen=True)
class ForeignSlide:
    """One slide's files: h5 files that may hold features, a bare tensor, and a file of coordinates alone."""

    slide_id: str
    h5: File | None
    tensor: File | None
    patches: File | None

    @property
    def files(self) -> list[File]:
        return [file for file in (self.h5, self.tensor, self.patches) if file]


def find_foreign(folder: str, encoder: str) -> list[ForeignSlide]:
    """Find another tool's feature files.

    Where the folder has several encoders' features, those in a subfolder named after `encoder` are taken.

    TRIDENT's embeddings of whole slides are taken if `encoder` names them, or if there is nothing else.
    """
    found: dict[str, dict[str, list[File]]] = defaultdict(lambda: defaultdict(list))
    for file in storage.list_files(folder):
        below = file.url.removeprefix(folder).split("/")[:-1]
        if file.url.endswith((".h5", ".hdf5", ".pt")) and not any(part.startswith(_NOT_FEATURES) for part in below):
            slide_id, is_tensor = slide_id_of(file.url), file.url.endswith(".pt")
            if not is_tensor and "patches" in below:
                found["patches"][slide_id.removesuffix("_patches")].append(file)
            else:
                found["tensor" if is_tensor else "h5"][slide_id].append(file)
    features = [file for kind in ("h5", "tensor") for files in found[kind].values() for file in files]
    require_utf8(file.url for file in features)
    of_slides = {file for file in features if f"/{_OF_SLIDES}" in file.url.removeprefix(folder)}
    named = [file for file in of_slides if key_of(_feature_set(file.url.removeprefix(folder))) == key_of(encoder)]
    features = named or [file for file in features if file not in of_slides] or features
    if not features:
        raise InputError(f"{folder} has no .h5 or .pt feature files. Check the path.")
    sets = {file.url: _feature_set(file.url.removeprefix(folder)) for file in features}
    names = set(sets.values()) - {""}
    if len(names) > 1:
        if not (names := {name for name in names if key_of(name) == key_of(encoder)}):
            raise InputError(
                f"{folder} has features of several encoders: {format_list(sorted(set(sets.values()) - {''}), 10)}. "
                "Name one of them with --encoder, or point at its folder."
            )
        features = [file for file in features if sets[file.url] in (*names, "")]
    wanted = set(features)

    def only(kind: str, slide_id: str) -> File | None:
        files = [file for file in found[kind].get(slide_id, []) if kind == "patches" or file in wanted]
        if len(files) > 1 and kind != "patches":
            raise InputError(f"The id '{slide_id}' collides: {format_list(f.url for f in files)}. Point at one folder.")
        return files[0] if len(files) == 1 else None

    ids = sorted({slide_id_of(file.url) for file in features})
    return [ForeignSlide(name, only("h5", name), only("tensor", name), only("patches", name)) for name in ids]


def _feature_set(path: str) -> str:
    """The encoder that a path names: TRIDENT's features_<name>, PrePATH's pt_files/<name>, STAMP's <name>-<hash>."""
    folders = path.split("/")[:-1]
    for before, name in zip(["", *folders], folders, strict=False):
        stem, _, code = name.rpartition("-")
        if name.startswith(("features_", f"{_OF_SLIDES}_")):
            return name.partition("features_")[2]
        if before in ("pt_files", "h5_files"):
            return name
        if stem and len(code) == 8 and set(code) <= set("0123456789abcdef") and not code.isdigit():
            return stem
    return ""


def read_foreign(slide: ForeignSlide, encoder: str, mpp: float | None) -> Shard:
    """The slide as a shard, with its rows in raster order if it has coordinates."""
    try:
        return _read(slide, encoder, mpp)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SlideError(f"{base_name(slide.files[0].url)} cannot be read: {error}") from error


def _read(slide: ForeignSlide, encoder: str, mpp: float | None) -> Shard:
    found: dict[str, Any] = {}
    for file in filter(None, (slide.patches, slide.h5)):
        with h5py.File(io.BytesIO(storage.read(file.url))) as h5:
            found |= h5.attrs
            for name in ("coords", "features", "feats"):
                if isinstance(h5.get(name), h5py.Dataset):
                    found |= {**h5[name].attrs, name: _values(h5[name], file)}
    features = found.get("features", found.get("feats"))
    if features is None:
        features = _tensor(slide)
    if features.ndim == 3 and len(features) == 1:  # Saved as a batch of one slide.
        features = features[0]
    if features.ndim == 1 and features.size:
        features = features[None]
        # A slide's embedding is a bag of one, with no place. TRIDENT lists the coordinates of all its tiles beside it.
        found = {name: found[name] for name in ("encoder", "extractor", "mpp") if name in found}
    if features.ndim != 2 and features.size:
        raise SlideError(f"features of shape {features.shape}: one row for each tile, or one vector, is needed")
    with np.errstate(over="ignore"):
        embeddings = features.astype(np.float16).reshape(len(features), -1 if features.size else 0)
    if not np.isfinite(embeddings).all():
        raise SlideError("some features are NaN, infinite, or beyond the range of float16")
    if np.abs(features).max(initial=0) and np.abs(embeddings).max() < np.finfo(np.float16).smallest_normal:
        raise SlideError("its features are so small that they round to nothing in float16. Scale them up")

    corners = found.get("coords") if len(embeddings) else None
    if corners is not None and corners.ndim == 3 and len(corners) == 1:
        corners = corners[0]
    if corners is not None and (corners.ndim != 2 or corners.shape[1] < 2 or not np.isfinite(corners).all()):
        raise SlideError(f"coords of shape {corners.shape}: a finite x and y are needed for each tile")
    if corners is not None and len(corners) != len(embeddings):
        raise SlideError(f"{len(embeddings)} rows of features, but {len(corners)} of coordinates")
    tile_px, tile_um = _number(found, "patch_size_level0"), None
    if tile_px is None and (size := _number(found, "patch_size")) and "downsample" in found:
        tile_px = size * float(np.ravel(found["downsample"])[0])
    if tile_px is None and _number(found, "patch_level") == 0:
        tile_px = _number(found, "patch_size")
    if (power := _number(found, "target_magnification")) and (size := _number(found, "patch_size")):
        tile_um = 10 * size / power  # Nominal: 20x is 0.5 µm/px.
    mpp = mpp or _number(found, "mpp")
    if corners is not None:
        order = np.lexsort(corners[:, :2].T)
        corners, embeddings = corners[order, :2], embeddings[order]
    if "feats" in found:  # STAMP, in microns. Its oldest files, which have no attributes, step by 224 for 256 µm.
        stated = _number(found, "tile_size_um") or _number(found, "tile_size")
        tile_um = stated or 256.0
        tile_px = tile_um / mpp if mpp else None
        if corners is not None:
            corners = corners * (1 if stated else 256 / 224) / mpp if mpp else None
    corners = None if corners is None else np.round(corners).astype(np.int64)
    origin = " ".join(str(found[key]) for key in ("encoder", "extractor") if found.get(key, "None") != "None")
    if not origin and slide.tensor and (folders := slide.tensor.url.split("/")[-3:-1])[0] == "pt_files":
        origin = folders[1]  # PrePATH names the encoder only there.
    digest, aliases = digest_of(embeddings), re.findall("[0-9a-f]{64}", str(found.get(EXPORTED_FROM, "")))
    recipe = Recipe(
        encoder=encoder, tile_um=tile_um, imported_from=origin or "unknown", imported_width=embeddings.shape[1]
    )
    if RECIPE in found:
        recipe = _exported_recipe(Recipe.model_validate_json(found[RECIPE]), recipe, is_unchanged=digest in aliases)
    info = ShardInfo(
        slide_id=slide.slide_id,
        fingerprint=digest,
        aliases=aliases,
        recipe=recipe,
        tiles=len(embeddings),
        mpp=mpp,
        tile_px=round(tile_px) if tile_px else None,
        width=_number(found, "level0_width"),
        height=_number(found, "level0_height"),
        reader="import",
    )
    return Shard(info, embeddings, corners, None)


def _values(dataset: h5py.Dataset, file: File) -> np.ndarray:
    """Read a dataset, unless it claims more than its file can hold, or than any slide has."""
    if dataset.nbytes > min(max(_MOST_COMPRESSION * file.size, 2**24), MAX_BYTES):
        raise SlideError(
            f"{base_name(file.url)} has {file.size:,} bytes, and declares a table of shape {dataset.shape}. That is "
            f"more than it can hold, or over the limit of {MAX_BYTES // 2**30} GB"
        )
    return dataset[()]


def _exported_recipe(stated: Recipe, derived: Recipe, is_unchanged: bool) -> Recipe:
    """Read back what `pulmo export` wrote. An adapted encoder stays unknown: whom it saw is only in its store."""
    known = {"tile_um"}
    if is_unchanged and not stated.pretrained:
        known |= {"weights", "transform", "pooling", "tiling", "tissue", "revision"}
    return derived.model_copy(update={name: getattr(stated, name) for name in known})


def _number(attributes: dict[str, Any], name: str) -> Any:
    """TRIDENT writes a missing value as the string None."""
    value = attributes.get(name)
    return None if value is None or isinstance(value, str | bytes) else float(value)


def _tensor(slide: ForeignSlide) -> np.ndarray:
    if slide.tensor is None:
        raise SlideError(f"{base_name(slide.files[0].url)} has no dataset named features or feats")
    from pulmo_ray.base.checkpoints import unpickle

    data = storage.read(slide.tensor.url)
    try:
        values = unpickle(io.BytesIO(data))
        return values if isinstance(values, np.ndarray) else values.detach().float().numpy()
    except Exception as error:  # A damaged pickle raises anything.
        raise SlideError(f"{base_name(slide.tensor.url)} is damaged, or not a bare tensor or array") from error
