from pathlib import Path

import pytest

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError
from pulmo_ray.config.slides import SlideOptions
from pulmo_ray.slides.sources import collisions, find_slides
from pulmo_ray.slides.staging import staged


def found(folder, *names, at=""):
    for name in names:
        storage.write(f"{folder}/{name}", name.encode())
    return find_slides(SlideOptions.parse({"slides": f"{folder}/{at}"}))[0]


def test_ids_lose_only_a_known_extension(tmp_path):
    sources = found(tmp_path, "007.svs", "deep/a.b.1.SVS", "a.b.2.ome.tif", "007.png", "._007.svs", "notes.docx")
    assert sorted(source.slide_id for source in sources) == ["007", "a.b.1", "a.b.2"]
    assert not collisions(sources)
    assert [len(group) for group in collisions(found(tmp_path, "other/A.B.1.ndpi"))] == [2]


def test_a_manifest_gives_ids_and_scales(tmp_path):
    (tmp_path / "list.csv").write_text("Slides for review\nPath;Slide ID;MPP\nscans\\a.svs;001;0,25\nscans/b.svs;;\n")
    sources = found(tmp_path, "scans/a.svs", "scans/b.svs", at="list.csv")
    assert [(source.slide_id, source.mpp) for source in sources] == [("001", 0.25), ("b", None)]
    (tmp_path / "list.csv").write_text("path,slide_id\nscans/a.svs,../../up\n")
    with pytest.raises(InputError, match="cannot name a file"):
        found(tmp_path, at="list.csv")


def test_companions_are_staged_beside_their_slide(bucket, server):
    mirax, dicom = found(bucket, "m.mrxs", "m/Slidedat.ini", "m/Data0000.dat", "series/1.dcm", "series/22.dcm")
    assert (mirax.slide_id, dicom.slide_id, len(dicom.files)) == ("m", "series", 2)
    for _ in range(2):
        with staged(mirax.files, 1) as paths:
            assert (Path(paths[0]).parent / "m/Slidedat.ini").read_text() == "m/Slidedat.ini"
    assert [size for path, size in server.gets.items() if path.endswith(".ini")] == [len("m/Slidedat.ini")]


def test_a_manifest_in_a_bucket_may_point_to_a_folder_above_it(bucket):
    storage.write(f"{bucket}/lists/list.csv", b"path\n../scans/a.svs\n")
    assert [source.url for source in found(bucket, "scans/a.svs", at="lists/list.csv")] == [f"{bucket}/scans/a.svs"]
