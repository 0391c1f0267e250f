"""A shard as the files of TRIDENT and CLAM."""

import io

import h5py
import numpy as np
import pandas as pd

from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.storage import File
from pulmo_ray.base.threads import map_ahead
from pulmo_ray.features.shard import Shard, digest_of, read_shard

# The attribute by which a slide that is exported and imported again is still known.
EXPORTED_FROM = "pulmo_fingerprints"
RECIPE = "pulmo_recipe"


def as_h5(shard: Shard) -> bytes:
    """The layout that TRIDENT's and CLAM's users expect, with both tools' attributes on the datasets."""
    info, buffer = shard.info, io.BytesIO()
    with h5py.File(buffer, "w") as h5:
        h5.attrs["written_by"] = "pulmo_ray"
        h5.attrs[EXPORTED_FROM] = " ".join(
            dict.fromkeys([info.fingerprint, digest_of(shard.embeddings), *info.aliases])
        )
        h5.attrs[RECIPE] = info.recipe.model_dump_json()
        features = h5.create_dataset("features", data=shard.embeddings.astype(np.float32))
        features.attrs.update(name=info.slide_id, encoder=info.recipe.encoder)
        if shard.corners is not None:
            power = round(10 / info.mpp) if info.mpp else None
            attributes = {
                "name": info.slide_id,
                # CLAM reads these three as a size at a level, and TRIDENT as a size at the target magnification.
                "patch_size": info.tile_px,
                "patch_level": 0,
                "downsample": (1.0, 1.0),
                "patch_size_level0": info.tile_px,
                "level0_magnification": power,
                "target_magnification": power,
                "level0_width": info.width,
                "level0_height": info.height,
                "mpp": info.mpp,
                "overlap": 0 if info.recipe.imported_from is None else None,
            }
            coords = h5.create_dataset("coords", data=shard.corners)
            coords.attrs.update({key: value for key, value in attributes.items() if value is not None})
    return buffer.getvalue()


def as_pt(shard: Shard) -> bytes:
    """The bare tensor that CLAM trains on."""
    import torch

    torch.save(torch.from_numpy(shard.embeddings.astype(np.float32)), buffer := io.BytesIO())
    return buffer.getvalue()


# For each layout, a slide's files below its encoder's folder.
LAYOUTS = {"trident": {"{}.h5": as_h5}, "clam": {"h5_files/{}.h5": as_h5, "pt_files/{}.pt": as_pt}}


def slide_means(encoder: str, files: dict[str, File]) -> pd.DataFrame:
    """Make a table with a row for each slide, whose embedding is the mean of its tiles' features."""

    def row(name: str) -> dict[str, object]:
        try:
            tiles = read_shard(files[name].url).embeddings
        except SlideError as error:
            raise InputError(f"{error}.") from error
        mean = tiles.mean(axis=0, dtype=np.float64).astype(np.float32)
        return {"slide_id": name, "encoder": encoder, "tiles": len(tiles), "embedding": mean}

    return pd.DataFrame(map_ahead(row, list(files)))
