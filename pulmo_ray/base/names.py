"""Slide ids: only a known extension is ever stripped from a name."""

SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf"),
    *(".ndpi", ".mrxs", ".scn", ".bif", ".svslide", ".dcm", ".kfb", ".sdpc"),
)
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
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
    return 0 < len(name.encode()) <= 200 and name.isprintable() and name[0] != "." and not set(name) & set("/\\")
