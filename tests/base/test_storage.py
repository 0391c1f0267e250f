import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pulmo_ray.base import buckets, storage
from pulmo_ray.base.cache import NodeCache, cache_home
from pulmo_ray.base.errors import InputError


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("bucket")


def test_disks_and_buckets_behave_alike(folder):
    url = storage.join(folder, "a b", "é+#%20.bin")
    assert storage.stat(url) is None
    with pytest.raises(FileNotFoundError):
        storage.read(url)
    storage.write(url, b"first")
    before = storage.stat(url)
    storage.write(url, b"0123456789")
    storage.write(storage.join(folder, "a b2", ".hidden"), b"")
    assert (storage.read(url), storage.read(url, last=3), storage.read(url, last=99)) == (
        b"0123456789",
        b"789",
        b"0123456789",
    )
    assert (
        storage.list_files(folder) == storage.list_files(storage.join(folder, "a b")) == [storage.stat(url)] != [before]
    )
    storage.delete(url)
    assert storage.list_files(folder) == []


def test_download_joins_ranges_of_one_version(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_RANGE_BYTES", 1000)
    storage.write(url := f"{bucket}/slide", data := os.urandom(4321))
    storage.download(file := storage.stat(url), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == data
    storage.write(url, data[::-1])
    with pytest.raises(InputError, match="changed while"):
        storage.download(file, tmp_path / "copy")


def test_a_wrong_key_is_bad_input(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="access denied"):
        storage.list_files(bucket)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_without_keys_requests_go_unsigned_rather_than_ask_for_an_identity(scheme, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert buckets.settings(scheme, {}) == {"skip_signature": True}
    assert buckets.settings(scheme, {"PULMO_CLOUD_IDENTITY": "1"}) == {}


def test_cache_fills_once_stays_under_its_cap_and_spares_what_is_in_use(tmp_path):
    cache, fills, sizes, lock = NodeCache(tmp_path.name, 3000e-9), [], [], threading.Lock()

    def use(key):
        def fill(folder):
            with lock:
                fills.append(key)
            (folder / "file").write_text(key * 1000)

        with cache.hold(key, 1000, fill) as folder:
            sizes.append(len(list((cache_home() / cache.name).glob("*-*"))))
            return (folder / "file").read_text()[0]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(use, "aaaaaa")) == list("aaaaaa")
        assert fills == ["a"]
        assert list(pool.map(use, "bcdefghijk" * 3)) == list("bcdefghijk" * 3)
    assert max(sizes) <= 3
    with pytest.raises(InputError, match="--cache-gb"), cache.hold("large", 4000, print):
        pass


def test_a_miss_does_not_list_the_cache(monkeypatch):
    cache, listed, listdir = NodeCache("counted", 1e-6), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for number in range(300):
        with cache.hold(str(number), 10, lambda folder: None):
            pass
    assert len(listed) < 25 and 80 < len(listdir(cache_home() / "counted")) <= 101


def test_a_cached_file_that_was_cut_short_is_made_again():
    for _ in range(2):
        with NodeCache("cut", 1).hold("a", 5, lambda folder: (folder / "file").write_text("whole")) as folder:
            assert (folder / "file").read_text() == "whole"
            (folder / "file").write_text("wh")


def test_a_full_cache_is_named():
    def fill(folder):
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"bytes")

    with (
        pytest.raises(InputError, match=r"cache .*/full is full.*PULMO_CACHE"),
        NodeCache("full", 1).hold("a", 5, fill),
    ):
        pass
