"""One slide's features as one Parquet file."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pulmo_ray.base import storage
from pulmo_ray.base.documents import Format
from pulmo_ray.base.errors import SlideError
from pulmo_ray.base.names import base_name
from pulmo_ray.base.records import ShardInfo

FORMAT = Format(1)
SUFFIX = ".parquet"
_ALIASES, _SOURCE = b"pulmo.aliases", b"pulmo.source"
_ROW_GROUP_BYTES = 32 * 2**20
_FOOTER_GUESS = 2**16


@dataclass(frozen=True)
class Shard:
    """One slide's features.

    `embeddings` is float16 [N, D] and `corners` is [N, 2], the level-0 x and y. Imports may lack both others.
    """

    info: ShardInfo
    embeddings: np.ndarray
    corners: np.ndarray | None
    tissue: np.ndarray | None


def digest_of(embeddings: np.ndarray) -> str:
    """Hash a slide's features, by which it is known under any name and after an export."""
    return hashlib.sha256(np.ascontiguousarray(embeddings).data).hexdigest()


def write_shard(url: str, shard: Shard) -> int:
    """Publish a shard whole, and return its size in bytes."""
    rows, width = shard.embeddings.shape
    # Nullable items make reading three times slower.
    vector = pa.list_(pa.field("element", pa.float16(), nullable=False), width)
    x, y = [[None] * rows] * 2 if shard.corners is None else shard.corners.T
    columns = {
        "slide_id": pa.repeat(shard.info.slide_id, rows),
        "x": pa.array(x, pa.int64()),
        "y": pa.array(y, pa.int64()),
        "tissue": pa.array([None] * rows if shard.tissue is None else shard.tissue, pa.float32()),
        "embedding": pa.FixedSizeListArray.from_arrays(pa.array(np.ravel(shard.embeddings)), type=vector),
    }
    aliases = dict.fromkeys([digest_of(shard.embeddings), *shard.info.aliases])
    source = os.fsencode(shard.info.source)
    metadata = {b"pulmo": shard.info.model_dump_json(), _ALIASES: " ".join(aliases), _SOURCE: source}
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table(columns, metadata=metadata),
        sink,
        compression="none",
        use_dictionary=["slide_id"],
        write_statistics=["slide_id", "x", "y", "tissue"],
        write_page_checksum=True,
        row_group_size=max(_ROW_GROUP_BYTES // (2 * width), 1),
    )
    data = sink.getvalue()
    storage.write(url, memoryview(data).cast("B"))
    return data.size


@contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise SlideError(f"{url} is damaged, or not a pulmo shard. Delete it and extract again ({error})") from error


def _info(schema: pa.Schema, url: str) -> ShardInfo:
    aliases = schema.metadata.get(_ALIASES, b"").decode().split()
    source = os.fsdecode(schema.metadata.get(_SOURCE, b""))
    info = ShardInfo(**FORMAT.decode(schema.metadata[b"pulmo"], url), aliases=aliases, source=source)
    if base_name(url) != info.slide_id + SUFFIX:
        raise ValueError(f"it holds the features of '{info.slide_id}'")
    return info


def _schema(url: str) -> pa.Schema:
    """Read a shard's schema from its footer alone."""
    tail = storage.read(url, last=_FOOTER_GUESS)
    if (length := int.from_bytes(tail[-8:-4], "little") + 12) > len(tail) and tail.endswith(b"PAR1"):
        tail = storage.read(url, last=length)
    return pq.read_schema(pa.BufferReader(tail))


def read_info(url: str) -> ShardInfo:
    with _reading(url):
        return _info(_schema(url), url)


def read_width(url: str) -> int:
    """The length of a shard's embeddings."""
    with _reading(url):
        return _schema(url).field("embedding").type.list_size


class _Ranges(io.RawIOBase):
    """A file that is fetched only where it is read."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, self._position = self._position, self._size if size < 0 else min(self._position + size, self._size)
        return storage.read_range(self._url, start, self._position) if self._position > start else b""


def read_corners(url: str, size: int) -> np.ndarray:
    """Read the tiles' corners [N, 2] from a shard of `size` bytes, without its features."""
    with _reading(url):
        table = pq.ParquetFile(_Ranges(url, size), pre_buffer=False).read(["x", "y"], use_threads=False)
        return np.column_stack([table["x"].to_numpy(), table["y"].to_numpy()])


def _is_finite(values: np.ndarray) -> bool:
    """Tell whether all values are finite.

    Ten times as fast as np.isfinite on float16, whose NaN and infinity have every bit of the exponent set.
    """
    if values.dtype != np.float16:
        return bool(np.isfinite(values).all())
    return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7C00)


def read_contents(url: str, info: ShardInfo) -> set[str]:
    """Return every hash by which a slide is known. A shard of the first release is read to hash its features."""
    if info.aliases or info.recipe.imported_from:
        return {info.fingerprint, *info.aliases}
    return {info.fingerprint, digest_of(read_shard(url).embeddings)}


def read_shard(url: str) -> Shard:
    with _reading(url):
        file = pq.ParquetFile(pa.BufferReader(storage.read(url)), page_checksum_verification=True)
        table = file.read(["x", "y", "tissue", "embedding"], use_threads=False)
        values = np.concatenate([chunk.flatten().to_numpy() for chunk in table["embedding"].chunks])
        info = _info(file.schema_arrow, url)
        if len(table) != info.tiles:
            raise ValueError(f"it has {len(table):,} of its {info.tiles:,} tiles")
        if not _is_finite(values):
            raise ValueError("some features are NaN or infinite")
        return Shard(
            info,
            values.reshape(len(table), -1),
            None if table["x"].null_count else np.column_stack([table["x"].to_numpy(), table["y"].to_numpy()]),
            None if table["tissue"].null_count else table["tissue"].to_numpy(),
        )
