import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.features.shard import Shard, read_shard, write_shard
from pulmo_ray.features.store import Store
from tests.support import assert_same_shards, read_csv, shards_of, write_bags

FEATURES = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
# Column by column, as CLAM writes them. In raster order the rows are 0, 2, 1, 3.
CORNERS, RASTER = np.array([[0, 0], [0, 512], [512, 0], [512, 512]]), [0, 2, 1, 3]


def h5(path, attrs=None, file_attrs=None, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(file_attrs or {})
        for name, values in datasets.items():
            file.create_dataset(name, data=values).attrs.update(attrs or {})


def pt(path, tensor):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(tensor, path)


def trident(root):
    job = root / "20x_256px_0px_overlap"
    h5(
        job / "features_uni_v1/007.h5",
        {"patch_size_level0": 512.0, "level0_width": "None"},
        features=FEATURES,
        coords=CORNERS,
    )
    h5(job / "patches/007_patches.h5", coords=CORNERS)
    h5(job / "slide_features_titan/007.h5", features=FEATURES[0])


def clam(root):
    h5(root / "h5_files/007.h5", features=FEATURES, coords=CORNERS.astype(np.int32))
    h5(root / "patches/007.h5", {"patch_size": 256, "patch_level": 1, "downsample": (2.0, 2.0)}, coords=CORNERS)
    pt(root / "pt_files/007.pt", torch.from_numpy(FEATURES))


def prepath(root):
    pt(root / "pt_files/uni/007.pt", torch.from_numpy(FEATURES))
    pt(root / "pt_files/other/007.pt", torch.zeros(4, 3))
    h5(root / "h5_files/uni/007.h5", coords=CORNERS)
    h5(root / "patches/007.h5", {"patch_size": 512, "patch_level": 0}, coords=CORNERS)


def stamp(root):
    facts = {"extractor": "uni", "unit": "um", "tile_size_um": 256.0, "feat_type": "tile"}
    h5(root / "uni-0a1b2c3d/site/007.h5", file_attrs=facts, feats=FEATURES.astype(np.float16), coords=CORNERS / 2)


@pytest.mark.parametrize("layout", [trident, clam, prepath, stamp])
def test_each_tools_files_come_in_and_go_out_again(pulmo, tmp_path, layout):
    layout(tmp_path / "theirs")
    pulmo("import", tmp_path / "theirs", "--encoder", "uni", "--mpp", 0.5, "--out", tmp_path / "store")
    pulmo("export", tmp_path / "store", "--out", tmp_path / "back")
    with h5py.File(tmp_path / "back/features_uni/007.h5") as file:
        np.testing.assert_array_equal(file["coords"], CORNERS[RASTER])
        np.testing.assert_array_equal(file["features"], FEATURES.astype(np.float16)[RASTER])
        assert file["coords"].attrs["patch_size_level0"] == 512


def test_bare_tensors_have_null_coordinates_and_bad_files_fail_alone(pulmo, tmp_path):
    theirs, store = tmp_path / "theirs", tmp_path / "store"
    for name, tensor in {
        "a": torch.full((2, 8), torch.nan),
        "b": torch.zeros(0, 8),
        "c": torch.from_numpy(FEATURES),
    }.items():
        pt(theirs / f"{name}.pt", tensor)
    pt(theirs / "d.pt", {"run": print})
    (theirs / "e.h5").write_text("not HDF5")
    pulmo("import", theirs, "--encoder", "uni", "--out", store, status=1)
    assert list(read_csv(store / "slides.csv")["status"]) == ["failed", "empty", "done", "failed", "failed"]
    shard = store / "features/uni/c.parquet"
    assert pq.read_table(shard)["x"].null_count == 4
    written = shard.stat().st_mtime_ns
    pt(theirs / "f.pt", torch.ones(3, 9))
    assert "imported_width is 9" in pulmo("import", theirs, "--encoder", "uni", "--out", store, status=2).err
    assert list(shards_of(store)) == ["c"] and shard.stat().st_mtime_ns == written


def test_nothing_paid_for_is_mixed_or_overwritten(pulmo, tmp_path):
    def bring(folder, status=0):
        return pulmo("import", tmp_path / folder, "--encoder", "uni", "--out", tmp_path / "store", status=status).err

    for folder, name, power, features in [("a", "1", 20, FEATURES), ("b", "2", 5, FEATURES), ("c", "1", 20, -FEATURES)]:
        attributes = {"patch_size": 256, "target_magnification": power}
        h5(tmp_path / folder / f"features_uni/{name}.h5", attributes, features=features, coords=CORNERS)
    original = (tmp_path / "a/features_uni/1.h5").read_bytes()
    bring("a")
    assert "not 512.0" in bring("b", status=2) and "collides" in bring("c", status=2)
    assert "did not write" in pulmo("export", tmp_path / "store", "--out", tmp_path / "a", status=2).err
    assert (tmp_path / "a/features_uni/1.h5").read_bytes() == original
    for _ in range(2):
        pulmo("export", tmp_path / "store", "--out", tmp_path / "back")


def test_one_slide_in_two_orders_has_one_fingerprint(pulmo, tmp_path):
    for name, rows in [("a", RASTER), ("b", [3, 1, 0, 2])]:
        h5(tmp_path / f"theirs/{name}.h5", feats=FEATURES[rows], coords=CORNERS[rows])
    pulmo("import", tmp_path / "theirs", "--encoder", "uni", "--out", tmp_path / "store")
    assert len({shard.info.fingerprint for shard in shards_of(tmp_path / "store").values()}) == 1


def test_a_leading_axis_and_tridents_numpy_pickles_are_read(pulmo, tmp_path):
    h5(tmp_path / "theirs/batch.h5", features=FEATURES[None], coords=CORNERS[None])
    pt(tmp_path / "theirs/array.pt", FEATURES)
    pulmo("import", tmp_path / "theirs", "--encoder", "uni", "--out", tmp_path / "store")
    shards = shards_of(tmp_path / "store")
    np.testing.assert_array_equal(shards["array"].embeddings, FEATURES.astype(np.float16))
    np.testing.assert_array_equal(shards["batch"].embeddings, FEATURES.astype(np.float16)[RASTER])
    np.testing.assert_array_equal(shards["batch"].corners, CORNERS[RASTER])


def test_files_that_cannot_hold_features_say_why(pulmo, tmp_path):
    h5(tmp_path / "theirs/good.h5", features=FEATURES)
    h5(tmp_path / "theirs/narrow.h5", features=FEATURES, coords=CORNERS[:, :1])
    h5(tmp_path / "theirs/tiny.h5", features=FEATURES * 1e-9)
    with h5py.File(tmp_path / "theirs/vast.h5", "w") as file:
        file.create_dataset("features", (10**9, 8), np.float32, chunks=True)
    said = pulmo("import", tmp_path / "theirs", "--encoder", "uni", "--out", tmp_path / "store", status=1).err
    assert "coords of shape (4, 1)" in said and "round to nothing" in said and "more than it can hold" in said


@pytest.mark.parametrize("states_its_recipe", [True, False])
def test_an_export_from_two_scanners_comes_back_whole(pulmo, tmp_path, states_its_recipe):
    scanners = {"aperio": (0.2527, 512), "hamamatsu": (0.2265, 565)}
    for name, (mpp, side) in scanners.items():
        recipe = Recipe(encoder="uni", tile_um=128)
        info = ShardInfo(slide_id=name, fingerprint=name, recipe=recipe, tiles=4, mpp=mpp, tile_px=side)
        shard = Shard(info, (FEATURES * mpp).astype(np.float16), CORNERS[RASTER], None)
        write_shard(Store(str(tmp_path / "store")).shard_url("uni", name), shard)
    pulmo("export", tmp_path / "store", "--out", tmp_path / "out")
    for path in [] if states_its_recipe else (tmp_path / "out").rglob("*.h5"):
        with h5py.File(path, "r+") as file:
            del file.attrs["pulmo_recipe"]
    pulmo("import", tmp_path / "out", "--encoder", "uni", "--out", tmp_path / "back")
    assert_same_shards(tmp_path / "store", tmp_path / "back")
    infos = {name: shard.info for name, shard in shards_of(tmp_path / "back").items()}
    assert {name: (info.mpp, info.tile_px) for name, info in infos.items()} == scanners
    assert {info.recipe.tile_um for info in infos.values()} == {128}


def test_clams_layout_has_what_its_loader_opens(pulmo, tmp_path):
    trident(tmp_path / "theirs")
    pulmo("import", tmp_path / "theirs", "--encoder", "uni", "--out", tmp_path / "store")
    pulmo("export", tmp_path / "store", "--layout", "clam", "--out", tmp_path / "out")
    tensor = torch.load(tmp_path / "out/features_uni/pt_files/007.pt")
    assert tensor.dtype == torch.float32
    with h5py.File(tmp_path / "out/features_uni/h5_files/007.h5") as file:
        np.testing.assert_array_equal(file["features"], tensor)
        np.testing.assert_array_equal(file["coords"], CORNERS[RASTER])
    pulmo("import", tmp_path / "out", "--encoder", "uni", "--out", tmp_path / "back")
    assert_same_shards(tmp_path / "store", tmp_path / "back")


def test_tridents_slide_embeddings_are_bags_of_one(pulmo, tmp_path):
    job = write_bags(tmp_path / "job/20x_512px_0px_overlap/features_conch_v15", "ab").parent
    (job / "slide_features_titan").mkdir()
    for name, vector in {"a": np.arange(6.0), "b": np.zeros(0)}.items():
        with h5py.File(job / f"slide_features_titan/{name}.h5", "w") as file:
            file["features"], file["coords"] = vector, np.zeros((4, 2), int)
    assert "1 done, 1 empty" in pulmo("import", job, "--encoder", "titan", "--out", tmp_path / "store").out
    shard = read_shard(str(tmp_path / "store/features/titan/a.parquet"))
    assert shard.embeddings.tolist() == [[0, 1, 2, 3, 4, 5]] and shard.corners is None
    assert "8 tiles" in pulmo("import", job, "--encoder", "mine", "--out", tmp_path / "store").out
