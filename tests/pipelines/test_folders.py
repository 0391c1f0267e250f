"""No command loses or mixes a file, and stored state is checked before it is trusted."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pulmo_ray
from pulmo_ray import InputError
from pulmo_ray.base import storage
from pulmo_ray.features.shard import Shard, write_shard
from pulmo_ray.pipelines import import_features
from tests.support import files_in, make_slide, read_csv, shards_of, toy_cohort, write_bags

QUICK = {"aggregator": "mean", "folds": 2, "epochs": 1}
FEW = {"resamples": 100}


@pytest.fixture(scope="module")
def commands(tiny, tmp_path_factory):
    """Each command as a function of its --out, and a folder that each has written."""
    root = tmp_path_factory.mktemp("folders")
    store, labels = toy_cohort(root, patients=12)
    slide, bags, task = make_slide(root / "a.svs", tiles=4), write_bags(root / "h5", "xy"), {"labels": labels, **QUICK}
    (root / "readers.csv").write_text("reader,case\nR1,1\nR2,2\n")
    predictions = root / "train/predictions.csv"
    calls = {
        "train": lambda out: pulmo_ray.train(store, target="label", out=out, **task),
        "train_site": lambda out: pulmo_ray.train(store, target="site", out=out, **task),
        "sweep": lambda out: pulmo_ray.sweep(store, target="label", out=out, **task, **FEW),
        "predict": lambda out: pulmo_ray.predict(store, model=root / "train", out=out),
        "evaluate": lambda out: pulmo_ray.evaluate(predictions, out=out, **FEW),
        "compare": lambda out: pulmo_ray.compare([predictions] * 2, permutations=100, out=out, **FEW),
        "check": lambda out: pulmo_ray.check(slide, out=out),
        "extract": lambda out: pulmo_ray.extract(slide, encoder=tiny, out=out),
        "import": lambda out: pulmo_ray.import_features(bags, encoder="theirs", out=out),
        "export": lambda out: pulmo_ray.export_features(store, out=out),
        "assign": lambda out: pulmo_ray.readers_assign(root / "readers.csv", cases=root / "readers.csv", out=out),
    }
    for name, call in calls.items():
        call(root / name)
    return calls, root


def results_in(folder):
    return {path: data for path, data in files_in(folder).items() if not path.startswith(".pulmo")}


def test_no_pair_of_commands_loses_or_mixes_a_file(commands, tmp_path):
    calls, root = commands
    for first, second in product(calls, calls):
        ours, theirs = results_in(root / first), results_in(root / second)
        if first != second and not ours.keys() & theirs.keys() and second not in ("import", "export", "assign"):
            continue  # These take seconds, and share no name with the first.
        out = shutil.copytree(root / first, tmp_path / f"{first}-{second}")
        before = files_in(out)
        try:
            calls[second](out)
        except InputError:
            assert first != second and ours.keys() & theirs.keys() and files_in(out) == before, (first, second)
            continue
        after = results_in(out)
        assert after.keys() == ours.keys() | theirs.keys(), (first, second)
        if {first, second} == {"extract", "import"}:
            assert set(read_csv(out / "slides.csv")["slide_id"]) == {"a", "x", "y"}
            del ours["slides.csv"]
        assert first == second or ours.items() <= after.items(), (first, second)


def test_no_command_replaces_a_users_own_file(commands, tmp_path):
    calls, root = commands
    for name, call in calls.items():
        paths = [path for path in results_in(root / name) if not path.startswith(("features/", "ledger/", "encoders/"))]
        for number, path in enumerate(paths):
            (own := tmp_path / f"{name}-{number}" / path).parent.mkdir(parents=True)
            own.write_text("slide_id,notes\n1,mine\n")
            with pytest.raises(InputError, match="did not write"):
                call(out := tmp_path / f"{name}-{number}")
            assert files_in(out) == {path: b"slide_id,notes\n1,mine\n"}


def test_a_model_of_other_patients_is_not_replaced(tmp_path):
    task = {"target": "label", "out": tmp_path, **QUICK}
    store, task["labels"] = toy_cohort(tmp_path / "data", patients=30)
    pulmo_ray.train(store, where="site=A", **task)
    with pytest.raises(InputError, match="a model of other patients"):
        pulmo_ray.train(store, where="site=B", **task)
    assert len(pulmo_ray.train(store, where="site=A,B", **task).table)


def test_every_file_belongs_to_the_present_result(tmp_path):
    store, labels = toy_cohort(tmp_path, patients=12)
    task = {"labels": labels, "target": "label", "folds": 2, "epochs": 1, "out": tmp_path / "sweep", **FEW}
    pulmo_ray.sweep(store, aggregator=["abmil", "mean"], by="site", **task)
    pulmo_ray.sweep(store, aggregator="abmil", **task)
    assert not [path for path in results_in(tmp_path / "sweep") if "toy_mean" in path or "subgroups" in path]
    assert len(list(tmp_path.glob("sweep/tensorboard/*/*/*"))) == 2

    out, names = tmp_path / "predicted", ["000-0", "001-0"]
    pulmo_ray.predict(store, model=tmp_path / "sweep", out=out)
    (out / "heatmaps/mine.png").write_text("mine")
    for shard in store.glob("features/toy/*"):
        if shard.stem not in names:
            shard.unlink()
    pulmo_ray.predict(store, model=tmp_path / "sweep", fold=1, out=out)
    assert {path.stem for path in out.glob("heatmaps/*")} == {*names, "mine"}
    assert list(json.loads((out / "answers.json").read_text())["found"][""]) == names


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_two_imports_at_once(tmp_path, place, request, monkeypatch):
    out = tmp_path / "store" if place == "disk" else request.getfixturevalue("bucket")
    names, record, meanwhile = [f"{n:03d}" for n in range(12)], import_features._record, []
    folders = [
        write_bags(tmp_path / str(seed), own, seed) for seed, own in enumerate([names[:6], names[:6], names[6:]])
    ]

    def bring(folder):
        return pulmo_ray.import_features(folder, encoder="toy", out=out)

    def interrupted(*arguments):
        monkeypatch.setattr(import_features, "_record", record)
        with ThreadPoolExecutor() as pool:
            meanwhile.extend(pool.submit(bring, folder) for folder in folders[1:])
        record(*arguments)

    monkeypatch.setattr(import_features, "_record", interrupted)
    bring(folders[0])
    assert "is locked" in str(meanwhile[0].exception()) and not meanwhile[1].result().failures
    assert len(pulmo_ray.export_features(out, out=tmp_path / "back").table) == 12
    assert storage.read(f"{out}/slides.csv").count(b",done,") == 12


def test_without_a_ledger_the_shards_refuse_another_hospitals_slides(tiny, tmp_path):
    def bring(name):
        pulmo_ray.import_features(tmp_path / name, encoder="toy", out=tmp_path / "imported")

    def extract(name):
        pulmo_ray.extract(tmp_path / name / "001.svs", encoder=tiny, out=tmp_path / "extracted")

    for seed, name in enumerate("ab"):
        write_bags(tmp_path / name, ["001"], seed)
        make_slide(tmp_path / name / "001.svs", seed, tiles=4)
    for add, store in [(bring, tmp_path / "imported"), (extract, tmp_path / "extracted")]:
        add("a")
        shards = files_in(store / "features")
        for leftover in ("ledger", ".pulmo"):
            shutil.rmtree(store / leftover)
        for _ in range(2):
            with pytest.raises(InputError, match="'001' collides"):
                add("b")
        add("a")
        assert files_in(store / "features") == shards


@pytest.mark.parametrize("damage", [lambda text: text[:99], lambda text: text.replace('"status"', '"x": 1, "status"')])
def test_a_damaged_ledger_stops_training_until_it_is_mended(tmp_path, damage):
    bags, store = write_bags(tmp_path / "h5", "abc"), tmp_path / "store"
    pulmo_ray.import_features(bags, encoder="toy", out=store)
    (bags / "a.h5").write_text("torn")
    assert pulmo_ray.import_features(bags, encoder="toy", out=store).failures
    (ledger := store / "ledger/toy.json").write_text(damage(ledger.read_text()))
    with pytest.raises(InputError, match=r"toy\.json is damaged"):
        pulmo_ray.train(store, labels="labels.csv", target="label", out=tmp_path / "run")
    (bags / "a.h5").unlink()
    pulmo_ray.import_features(bags, encoder="toy", out=store)
    assert list(read_csv(store / "slides.csv")["status"]) == ["failed", "done", "done"]


def test_a_damaged_fit_is_named_and_fitted_again(commands, tmp_path, capsys):
    calls, root = commands
    for name, pattern in [("train", "progress/fold_1.safetensors"), ("sweep", "trials/*.safetensors")]:
        fit = next(shutil.copytree(root / name, tmp_path / name).glob(pattern))
        data = fit.read_bytes()
        middle = (8 + int.from_bytes(data[:8], "little") + len(data)) // 2 - 150
        fit.write_bytes(data[:middle] + b"\x01" * 16 + data[middle + 16 :])
        calls[name](tmp_path / name)
        assert f"{fit.name} is damaged" in capsys.readouterr().err
        assert files_in(tmp_path / name / "model") == files_in(root / name / "model")


@pytest.mark.parametrize("change", [{"classes": ["tumour", "benign"]}, {"thresholds": {"tumour": float("nan")}}])
def test_an_edited_model_is_refused(commands, tmp_path, change):
    card = shutil.copytree(commands[1] / "train/model", tmp_path / "model") / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(InputError, match=r"model\.json is damaged \(it has changed"):
        pulmo_ray.predict(commands[1] / "store", model=card.parent, out=tmp_path / "out")


def test_shards_that_are_not_what_they_claim(commands, tmp_path):
    store, labels = toy_cohort(tmp_path, patients=12)
    shard, path = shards_of(store)["003-0"], store / "features/toy/003-0.parquet"
    broken = shard.embeddings.copy()
    broken[2, 1] = np.nan
    renamed = [shard.info.model_copy(update={"slide_id": name}) for name in ("004-0", "../../../up")]
    cases = [(shard.info, broken, "NaN"), *((info, shard.embeddings, "holds the features of") for info in renamed)]
    for info, embeddings, cause in cases:
        write_shard(str(path), Shard(info, embeddings, shard.corners, None))
        with pytest.raises(InputError, match=rf"003-0\.parquet is damaged.*{cause}"):
            pulmo_ray.train(store, labels=labels, target="label", out=tmp_path / "run", **QUICK)
    write_shard(str(path), Shard(shard.info, broken, shard.corners, None))
    outcome = pulmo_ray.predict(store, model=commands[1] / "train", out=tmp_path / "predicted")
    assert len(outcome.table) == 11 and "NaN" in outcome.failures[0]


def test_a_study_uses_a_mask_that_was_edited_in_its_check(cohort, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cohort / "slides", "slides")
    shutil.move("slides/G015-1.svs", "later.svs")
    study = {"out": "out", "encoders": [str(tiny)], "tasks": {"pattern": {"target": "pattern"}}, **QUICK, **FEW}
    study["cohorts"] = {"development": {"slides": "slides", "labels": str(cohort / "labels.csv")}}

    def run():
        Path("study.yaml").write_text(json.dumps(study))
        pulmo_ray.run("study.yaml")
        return {path.stem: path.stat().st_mtime_ns for path in Path("out/stores").rglob("*.parquet")}

    first, tiles = run(), len(shards_of("out/stores/development")["G003-1"].embeddings)
    mask = Image.open(path := "out/check/development/masks/G003-1.png")
    mask.paste(0, (0, 0, mask.width // 2, mask.height))
    mask.save(path)
    shutil.move("later.svs", "slides/G015-1.svs")
    second = run()
    assert {name for name in second if first.get(name) != second[name]} == {"G003-1", "G015-1"}
    assert len(shards_of("out/stores/development")["G003-1"].embeddings) < tiles
    study["cohorts"]["development"]["masks"] = "out/check/development/masks"
    assert run() == second
