import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import InputError, SlideError
from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.features import bags
from pulmo_ray.features.assembly import Assembly, Piece
from pulmo_ray.features.bags import Bags
from pulmo_ray.features.shard import read_shard
from pulmo_ray.features.store import Store
from tests.support import write_store

TILES = np.random.default_rng(0).normal(size=(300, 64)).astype(np.float16)


def test_other_tools_read_a_shard_directly(tmp_path):
    path = write_store(tmp_path, {"007": TILES}) / "features/toy/007.parquet"
    schema, frame = pq.read_schema(path), pd.read_parquet(path)
    assert schema.names == ["slide_id", "x", "y", "tissue", "embedding"]
    item = schema.field("embedding").type.value_field
    assert (item.type, item.nullable, json.loads(schema.metadata[b"pulmo"])["format"]) == (pa.float16(), False, 1)
    assert set(frame["slide_id"]) == {"007"}
    np.testing.assert_array_equal(np.stack(frame["embedding"]), TILES)


def test_a_flipped_bit_or_a_newer_format_is_refused(tmp_path):
    path = write_store(tmp_path, {"a": TILES}) / "features/toy/a.parquet"
    table, data = pq.read_table(path), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(SlideError, match="damaged"):
        read_shard(str(path))
    pq.write_table(table.replace_schema_metadata({"pulmo": '{"format": 2}'}), path)
    with pytest.raises(InputError, match="Upgrade"):
        read_shard(str(path))


@given(st.lists(st.integers(0, 9)), st.permutations(range(10)))
def test_pieces_join_in_any_order_and_may_come_twice(repeats, order):
    info = ShardInfo(slide_id="a", fingerprint="", recipe=Recipe(encoder="toy"), tiles=300)
    assembly = Assembly(info)
    for part in [*repeats, *order]:
        rows = np.arange(part, 300, 10)
        assembly.add(Piece(info, rows, np.c_[rows, rows], np.ones(30), rows[:0]), TILES[rows], "fp32")
    assert assembly.complete
    np.testing.assert_array_equal(assembly.shard().embeddings, TILES)


def test_bags_are_right_from_a_cache_smaller_than_the_cohort(tmp_path, monkeypatch):
    monkeypatch.setenv("PULMO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pulmo_ray.features.bags._KEPT_BYTES", 0)
    files = Store(str(write_store(tmp_path / "store", {str(n): TILES + n for n in range(6)}))).shards()["toy"]
    bags = Bags([[files["0"], files["1"], files["2"]], *([files[name]] for name in "345")], cache_gb=1e-4)
    for _ in range(2):
        held = [bags(sample) for sample in range(4)]
        np.testing.assert_array_equal(
            np.concatenate([b.embeddings for b in held]), np.concatenate([TILES + n for n in range(6)])
        )
        assert len(np.unique(held[0].cells, axis=0)) == 900
        assert sum(path.stat().st_size for path in cache_home().rglob("*.npy")) <= 1e5


def test_a_cohort_larger_than_the_cache_keeps_a_fixed_part_of_itself_there(tmp_path, monkeypatch):
    monkeypatch.setenv("PULMO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(bags, "_SMALL_BYTES", 0)
    rng, decoded = np.random.default_rng(0), []
    store = Store(str(write_store(tmp_path / "store", {str(n): rng.normal(size=(50, 64)) for n in range(20)})))
    files = list(store.shards()["toy"].values())
    monkeypatch.setattr(bags, "read_shard", lambda url: decoded.append(url) or read_shard(url))
    opener = bags.Bags([[file] for file in files], sum(file.size for file in files) / 1.95e9)
    for sample in [*range(20)] * 4:
        np.testing.assert_array_equal(opener(sample).embeddings, read_shard(files[sample].url).embeddings)
    assert len(decoded) == 9 + 4 * 11
