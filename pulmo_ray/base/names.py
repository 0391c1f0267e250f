"""Names from paths. Only a known extension is ever stripped from a slide's."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from pulmo_ray.base.errors import InputError

# Slides that no reader takes. They are listed, so that each is named and none is passed over.
UNSUPPORTED_SUFFIXES = (".vsi", ".isyntax", ".i2syntax", ".nd2", ".lif", ".zvi", ".tmap", ".mds", ".mdsx", ".jp2")
SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf"),
    *(".ndpi", ".mrxs", ".scn", ".bif", ".svslide", ".dcm", ".kfb", ".sdpc"),
    *(".qptiff", ".czi", ".vms", ".vmu", ".avs", *UNSUPPORTED_SUFFIXES),
)
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
PATH_COLUMNS = ("path", "wsi", "image_path", "slide_path", "file", "filename")
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt", ".parquet")


def base_name(path: str) -> str:
    return path.replace("\\", "/").rstrip("/").rpartition("/")[2]


def slide_id_of(path: str) -> str:
    """The file's name without its folder and known extension: `a.b.1.svs` is `a.b.1`."""
    name = base_name(path)
    for suffix in (*SLIDE_SUFFIXES, *PICTURE_SUFFIXES, *FEATURE_SUFFIXES):
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return name


def is_file_name(name: str) -> bool:
    """Whether `name`, with an extension, can name a file on every kind of storage."""
    return 0 < len(os.fsencode(name)) <= 200 and name.isprintable() and name[0] != "." and not set(name) & set("/\\")


def require_utf8(paths: Iterable[str]) -> None:
    """Refuse a path in an older encoding, such as Latin-1. No table or report could hold it."""
    for path in paths:
        if re.search("[\udc80-\udcff]", path):
            shown = os.fsencode(path).decode(errors="backslashreplace")
            raise InputError(f"{shown}: the name is not in UTF-8. Rename the file or folder.")


def stays_inside(path: str) -> bool:
    """Whether a relative path, such as one read from a file, leads to a file below its folder."""
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def short_names(urls: Sequence[str]) -> list[str]:
    """What tells the paths apart: runs/a/predictions.csv and runs/b/predictions.csv are a and b."""
    paths = [url.split("/") for url in urls]
    start = min(
        len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))), min(map(len, paths)) - 1
    )
    parts = [path[start:] for path in paths]
    if len({path[-1] for path in parts}) == 1 and min(map(len, parts)) > 1:
        names = ["/".join(path[:-1]) for path in parts]
    else:
        names = [os.path.splitext("/".join(path))[0] for path in parts]
    return names if len(set(names)) == len(names) else [f"{'/'.join(path)} ({n})" for n, path in enumerate(parts, 1)]
