import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.support import read_csv, shards_of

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
