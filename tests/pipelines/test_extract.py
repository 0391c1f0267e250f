import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide
import pytest
import timm
import torch
from safetensors.torch import load_file
from torchvision import transforms

import pulmo_ray
from pulmo_ray.base import storage
from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.executor import Node, Workers
from pulmo_ray.config.slides import SlideOptions
from pulmo_ray.encoders.resolve import resolve_encoders
from pulmo_ray.encoders.runner import make_runner
from pulmo_ray.features.store import Store
from pulmo_ray.pipelines.extract import extraction, plan
from pulmo_ray.pipelines.extract.workers import EncodeTiles, read_job
from pulmo_ray.pipelines.runtime.resources import plan_layout
from pulmo_ray.slides.cucim_reader import CucimReader
from pulmo_ray.slides.generate import write_svs
from pulmo_ray.slides.sources import find_slides
from tests.support import (
    TINY_VIT,
    assert_same_shards,
    cosines,
    damage,
    make_slide,
    read_csv,
    save_timm_folder,
    shards_of,
)

IDS = ["007", "a.b.1", "a.b.2"]


@pytest.fixture(scope="module")
def clean(tiny, tmp_path_factory):
    """A folder with three `slides` and their `store`."""
    root = tmp_path_factory.mktemp("clean")
    for seed, name in enumerate(IDS):
        make_slide(root / "slides" / f"{name}.svs", seed)
    pulmo_ray.extract(root / "slides", encoder=tiny, out=root / "store", precision="fp32")
    return root


@pytest.fixture
def extract(pulmo, tiny, tmp_path):
    def run(slides, *flags, out=None, status=0):
        out = out or tmp_path / "store"
        return pulmo("extract", slides, "--encoder", tiny, "--precision", "fp32", "--out", out, *flags, status=status)

    return run


def versions(store):
    [files] = Store(str(store)).shards().values()
    return {name: file.version for name, file in files.items()}


@torch.no_grad()
def reference(model, path, shard, mean, std):
    transform = transforms.Compose([transforms.Resize(224), transforms.ToTensor(), transforms.Normalize(mean, std)])
    with openslide.OpenSlide(path) as slide:
        tiles = [slide.read_region(xy, 0, (shard.info.tile_px,) * 2).convert("RGB") for xy in shard.corners.tolist()]
    return model.eval()(torch.stack([transform(tile) for tile in tiles]))


def test_features_are_those_of_openslide_pillow_and_timm(clean, tiny):
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="avg", **TINY_VIT)
    model.load_state_dict(load_file(tiny / "model.safetensors"))
    shards = shards_of(clean / "store")
    assert list(shards) == IDS
    for name, shard in shards.items():
        expected = reference(model, clean / "slides" / f"{name}.svs", shard, [0.5] * 3, [0.25] * 3)
        np.testing.assert_allclose(shard.embeddings, expected, atol=5e-3)
        assert shard.corners[:, ::-1].tolist() == sorted(shard.corners[:, ::-1].tolist())
        assert (shard.info.tiles, shard.info.mpp, shard.info.level, shard.info.precision) == (12, 0.5, 0, "fp32")


@pytest.mark.parametrize(("precision", "least"), [("auto", 0.999), ("fp32", 0.99999)])
def test_resnet50_on_a_real_slide(pulmo, data, tmp_path, precision, least):
    try:
        resolve_encoders(["resnet50"])
    except pulmo_ray.InputError as error:
        pytest.skip(str(error))
    pulmo(
        "extract",
        path := data / "slides/CMU-1-Small-Region.svs",
        "--encoder",
        "resnet50",
        "--precision",
        precision,
        "--out",
        tmp_path,
    )
    [shard] = shards_of(tmp_path).values()
    model = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=[3])
    expected = reference(model, path, shard, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))[0].mean((2, 3))
    assert cosines(shard.embeddings, expected).min() >= least


def test_bad_slides_fail_alone_and_say_why(extract, clean, tmp_path):
    slides = Path(shutil.copytree(clean / "slides", tmp_path / "slides"))
    (slides / "cut.svs").write_bytes((slides / "007.svs").read_bytes()[:90_000])
    (slides / "void.svs").touch()
    write_svs(str(slides / "blank.svs"), np.full((1000, 1000, 3), 243, np.uint8), 0.5)
    damage(make_slide(slides / "zeroed.svs", tiles=30), whole=True)
    damage(make_slide(slides / "halved.svs", tiles=30), whole=False)
    assert "failed: cut: truncated" in extract(slides, status=1).err
    table = read_csv(tmp_path / "store/slides.csv").set_index("slide_id")
    statuses = dict.fromkeys([*IDS, "zeroed", "halved"], "done") | {"cut": "failed", "void": "failed", "blank": "empty"}
    assert table["status"].to_dict() == statuses
    assert table["reason"].drop(IDS).notna().all()
    for name in ("zeroed", "halved"):
        assert 0 < table.at[name, "dropped_tiles"] == 30 - len(shards_of(tmp_path / "store")[name].embeddings)
    assert "No slide is usable" in extract(slides / "void.svs", out=tmp_path / "other", status=2).err


def test_after_a_crash_the_next_reader_is_tried_and_a_slide_that_crashes_them_all_fails_alone(
    cluster, extract, clean, tmp_path, monkeypatch
):
    def crashing(job, **options):
        if job.source.skip_readers < {"a.b.1": 2, "a.b.2": 1}.get(job.source.slide_id, 0):
            (tmp_path / f"crash-{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield from read_job(job, **options)

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "read_job", crashing)
        assert "a.b.1: its worker crashed" in extract(clean / "slides", status=1).err
    assert len(list(tmp_path.glob("crash-*"))) == 9
    shards, before = shards_of(tmp_path / "store"), versions(tmp_path / "store")
    assert {name: shard.info.reader for name, shard in shards.items()} == {"007": "cucim", "a.b.2": "openslide"}
    assert cosines(shards["a.b.2"].embeddings, shards_of(clean / "store")["a.b.2"].embeddings).min() > 0.999
    extract(clean / "slides")
    assert len(versions(tmp_path / "store")) == 3 and before.items() < versions(tmp_path / "store").items()


def test_killed_workers_and_split_slides_change_nothing(cluster, extract, clean, tmp_path, monkeypatch):
    def die_once(name):
        if not (tmp_path / name).exists():
            (tmp_path / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def reading(job, **options):
        for message in read_job(job, **options):
            yield message
            die_once("reader")

    class Encoding(EncodeTiles):
        def __call__(self, message):
            die_once("encoder")
            return super().__call__(message)

    monkeypatch.setattr(extraction, "read_job", reading)
    monkeypatch.setattr(extraction, "EncodeTiles", Encoding)
    monkeypatch.setattr(extraction, "MESSAGE_TILES", {"cpu": 3, "cuda": 3})
    monkeypatch.setattr(extraction, "divide", lambda jobs, _: plan.divide(jobs, 6))
    monkeypatch.setattr(plan, "_MIN_PART_BYTES", 1)
    extract(clean / "slides")
    assert (tmp_path / "reader").exists() and (tmp_path / "encoder").exists()
    assert_same_shards(tmp_path / "store", clean / "store")


def test_resume_redoes_exactly_what_changed(extract, clean, tmp_path, monkeypatch):
    slides, store = Path(shutil.copytree(clean / "slides", tmp_path / "slides")), tmp_path / "store"
    shutil.copytree(clean / "store", store)
    shutil.rmtree(store / "ledger")
    before = versions(store)
    extract(slides)
    make_slide(slides / "007.svs", seed=9, tiles=5)
    extract(slides)
    assert [name for name in IDS if versions(store)[name] != before[name]] == ["007"]
    assert list(read_csv(store / "slides.csv")["tiles"]) == [5, 12, 12]
    monkeypatch.setattr(extraction, "ray_session", None)
    assert "Nothing new" in extract(slides).out
    assert "tile_um is 128.0 there, not 200.0" in extract(slides, "--tile-um", 200, status=2).err
    make_slide(tmp_path / "hospital_b/007.svs", seed=4)
    assert "collides" in extract(tmp_path / "hospital_b", status=2).err
    assert list(read_csv(store / "slides.csv")["tiles"]) == [5, 12, 12]


def test_from_and_to_a_bucket_with_one_fetch_a_slide(cluster, extract, clean, bucket, server):
    files = storage.list_files(str(clean / "slides"))
    for file in files:
        storage.write(f"{bucket}/slides/{Path(file.url).name}", storage.read(file.url))
    cap = 2.2 * max(file.size for file in files)
    extract(f"{bucket}/slides", "--cache-gb", cap / 1e9, out=f"{bucket}/store")
    assert sum(size for path, size in server.gets.items() if path.endswith(".svs")) == sum(file.size for file in files)
    assert sum(path.stat().st_size for path in (cache_home() / "slides").rglob("*.svs")) <= cap
    assert_same_shards(f"{bucket}/store", clean / "store")
    server.gets.clear()
    extract(f"{bucket}/slides", out=f"{bucket}/store")
    assert not [path for path in server.gets if path.endswith((".svs", ".parquet"))]


def test_two_encoders_cost_one_decode(extract, clean, tmp_path, monkeypatch):
    extract(clean / "slides", "--encoder", save_timm_folder(tmp_path / "second", seed=1))
    assert [len(files) for files in Store(str(tmp_path / "store")).shards().values()] == [3, 3]

    reads, read = [], CucimReader.read
    monkeypatch.setattr(CucimReader, "read", lambda *arguments: reads.append(arguments[1:]) or read(*arguments))
    monkeypatch.setattr("pulmo_ray.base.devices.prepare_process", lambda threads: None)
    source = find_slides(SlideOptions.parse({"slides": clean / "slides"}))[0][0]
    recipe, counts = shards_of(clean / "store")["007"].info.recipe, []
    for names in ("a", "ab"):
        reads.clear()
        messages = list(read_job(plan.SlideJob(source, dict.fromkeys(names)), dict.fromkeys(names, recipe), 64, 1))
        assert list(messages[-1].tiles) == list(names)
        counts.append(len(reads))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("cpus", [1, 2, 16, 96])
@pytest.mark.parametrize("weights", [1e8, 4.5e9])
def test_encoders_always_leave_a_reader_room(cpus, weights):
    layout = plan_layout(Workers("cpu", [Node(cpus, 0, 32e9)]), weights, 1e12, remote=False)
    assert layout.encoders * layout.cpus + layout.reader_cpus <= cpus
    assert layout.encoders * layout.threads > cpus / 2


def test_a_corrected_encoder_is_not_mixed_with_its_earlier_features(extract, clean, tmp_path, monkeypatch):
    def corrected(*arguments):
        return [replace(encoder, spec=replace(encoder.spec, revision=2)) for encoder in resolve_encoders(*arguments)]

    shutil.copytree(clean / "store", tmp_path / "store")
    monkeypatch.setattr("pulmo_ray.pipelines.extract.driver.resolve_encoders", corrected)
    assert "revision is None there, not 2" in extract(clean / "slides", status=2).err


@pytest.mark.parametrize("name", [b"caf\xe9.svs", b"caf\xe9/a.svs"])
def test_a_latin_1_name_is_refused_by_name(extract, tmp_path, name):
    (path := tmp_path / "slides" / os.fsdecode(name)).parent.mkdir(parents=True)
    path.write_bytes(b"slide")
    for given in (tmp_path / "slides", path):
        assert "caf\\xe9" in extract(given, status=2).err


def test_falling_back_from_compiling_is_said(extract, clean, monkeypatch):
    def make(network, device, precision, compiled, is_mixed):
        if compiled:
            raise RuntimeError("no compiler")
        return make_runner(network, device, precision, compiled)

    monkeypatch.setattr("pulmo_ray.encoders.embedder.make_runner", make)
    monkeypatch.setattr("pulmo_ray.encoders.cpu.can_fuse", lambda backbone: False)
    monkeypatch.setitem(extraction._COMPILE_FROM_BYTES, "cpu", 0)
    assert "compiled, cannot run, so a slower way is tried: no compiler" in extract(clean / "slides").err
