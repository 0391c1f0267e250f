"""Generated slides, encoders, stores and tables for tests."""

import html
import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

from pulmo_ray.base.records import Recipe, ShardInfo
from pulmo_ray.config.slides import EncodeOptions
from pulmo_ray.features.shard import Shard, read_shard, write_shard
from pulmo_ray.features.store import Store
from pulmo_ray.slides.generate import paint_slide, write_svs
from pulmo_ray.slides.opened import opened
from pulmo_ray.slides.sources import find_slides
from pulmo_ray.stats.predictions import Classified, Measured, Survival
from pulmo_ray.tasks.registry import task_of

TINY_VIT = {"embed_dim": 32, "depth": 1, "num_heads": 2, "patch_size": 32}


@cache
def section(seed=0, tiles=12, mpp=0.5):
    return paint_slide(np.random.default_rng(seed), tiles, "solid", mpp)


def make_slide(path, seed=0, tiles=12, mpp=0.5):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_svs(str(path), section(seed, tiles, mpp), mpp)
    return path


SCN = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection sizeX="3584000" sizeY="1536000">
<image><creationDate>2020-01-01T00:00:00Z</creationDate><device model="generated" version="1"/>
<pixels sizeX="{0}" sizeY="{1}"><dimension sizeX="{0}" sizeY="{1}" r="0" ifd="0"/></pixels>
<view sizeX="{2}" sizeY="{3}" offsetX="1536000" offsetY="640000" spacingZ="0"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>"""


def write_scn(path, pixels):
    """A Leica slide at 0.5 µm/px, whose scanned part starts at 3072, 1280."""
    height, width = pixels.shape[:2]
    description = SCN.format(width, height, width * 500, height * 500)
    scale = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, tile=(256, 256), compression="jpeg", description=description, metadata=None, **scale)
    return path


def damage(path, whole):
    """Zero the richest stored tile of level 0, or its second half; and return the tile's box."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        index = int(np.argmax(page.databytecounts))
        start, size = page.dataoffsets[index], page.databytecounts[index]
        row, column = divmod(index, page.chunked[1])
    with open(path, "r+b") as file:
        file.seek(start if whole else start + size // 2)
        file.write(bytes(size if whole else size // 2 - 2))
    return column * page.tilewidth, row * page.tilelength, page.tilewidth


def open_one(path, **options):
    config = EncodeOptions.parse({"slides": path, **options})
    return opened(find_slides(config)[0][0], config.tissue, config.cache_gb)


def masks_of(path, **options):
    with open_one(path, **options) as opened:
        return opened.masks


def corners_of(path, **options):
    with open_one(path, **options) as opened:
        grid = opened.grid(256, 0)
    return set(zip(grid.x.tolist(), grid.y.tolist(), strict=True))


def save_timm_folder(folder, seed):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="avg", **TINY_VIT)
    data = {
        "input_size": [3, 224, 224],
        "interpolation": "bilinear",
        "crop_pct": 1,
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    }
    config = {
        "architecture": "vit_tiny_patch16_224",
        "global_pool": "avg",
        "model_args": TINY_VIT,
        "pretrained_cfg": data,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def shards_of(store):
    """By slide id, for a store with one encoder."""
    [files] = Store(str(store)).shards().values()
    return {name: read_shard(file.url) for name, file in files.items()}


def assert_same_shards(first, second):
    ours, theirs = shards_of(first), shards_of(second)
    assert ours.keys() == theirs.keys()
    for name, shard in ours.items():
        np.testing.assert_array_equal(shard.corners, theirs[name].corners)
        np.testing.assert_array_equal(shard.embeddings, theirs[name].embeddings)


def cosines(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def write_store(folder, bags, encoder="toy"):
    for name, tiles in bags.items():
        tiles = np.asarray(tiles, np.float16)
        fingerprint = tiles.tobytes()[:32].hex()
        info = ShardInfo(
            slide_id=name,
            fingerprint=fingerprint,
            recipe=Recipe(encoder=encoder),
            mpp=0.5,
            tiles=len(tiles),
            tile_px=256,
        )
        corners = np.column_stack([np.arange(len(tiles)) % 8, np.arange(len(tiles)) // 8]) * 256
        write_shard(Store(str(folder)).shard_url(encoder, name), Shard(info, tiles, corners, None))
    return folder


def toy_cohort(folder, patients=30, slides=1, width=16, signal=3.0, seed=0, encoder="toy"):
    """A store and labels.csv. A third of a tumour slide's tiles are shifted, and its patient dies sooner."""
    rng, bags, rows = np.random.default_rng(seed), {}, []
    for patient in range(patients):
        sick, style = patient % 2, rng.normal(0, 0.3, width)
        months = round(rng.exponential(5 if sick else 60) + 0.1, 2)
        for number in range(slides):
            tiles = rng.normal(size=(rng.integers(9, 16), width)) + style
            tiles[::3, :4] += signal * sick
            bags[f"{patient:03d}-{number}"] = tiles
            rows.append(
                (
                    f"{patient:03d}-{number}",
                    f"{patient:03d}",
                    ("benign", "tumour")[sick],
                    "ABC"[patient % 3],
                    min(months, 50),
                    int(months < 50),
                )
            )
    write_store(folder / "store", bags, encoder)
    pd.DataFrame(rows, columns=["slide_id", "patient_id", "label", "site", "months", "died"]).to_csv(
        folder / "labels.csv", index=False
    )
    return folder / "store", folder / "labels.csv"


def _ids(count, patient, fold):
    patient = np.arange(count) if patient is None else patient
    names = [
        np.array([f"{prefix}{i:06d}" for i in ids], object) for prefix, ids in [("s", range(count)), ("p", patient)]
    ]
    return *names, np.zeros(count, int) if fold is None else np.asarray(fold)


def classified(label, probability, patient=None, fold=None):
    """From scores [N] for the second of two classes, or probabilities [N, C]."""
    probability = np.asarray(probability, float)
    probability = np.column_stack([1 - probability, probability]) if probability.ndim == 1 else probability
    classes = tuple("abcdefgh"[: probability.shape[1]])
    return Classified(*_ids(len(label), patient, fold), classes, np.asarray(label, int), probability)


def random_classified(rng, count, classes=3, skill=1.5, label=None, **ids):
    label = rng.integers(classes, size=count) if label is None else label
    odds = np.exp(rng.normal(size=(count, classes)) + skill * np.eye(classes)[label])
    return classified(label, odds / odds.sum(axis=1, keepdims=True), **ids)


def auc_within_folds(table, name):
    """scikit-learn's AUC of each fold, weighted by the fold's pairs."""
    from sklearn.metrics import roc_auc_score

    folds = [(rows["label"] == name, rows[f"prob_{name}"]) for _, rows in table.groupby("fold")]
    folds = [(truth, score) for truth, score in folds if truth.nunique() == 2]
    pairs = [truth.sum() * (~truth).sum() for truth, _ in folds]
    return np.average([roc_auc_score(*fold) for fold in folds], weights=pairs)


def files_in(folder):
    """The content of every file below a folder, by relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_bags(folder, names, seed=0, width=8):
    """Features as TRIDENT writes them, for `pulmo import`."""
    import h5py

    rng = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        with h5py.File(Path(folder, f"{name}.h5"), "w") as file:
            file["features"], file["coords"] = rng.normal(size=(4, width)), np.c_[np.arange(4) * 256, np.zeros(4, int)]
    return folder


def survival(time, event, risk, patient=None, fold=None):
    return Survival(
        *_ids(len(time), patient, fold), np.asarray(time, float), np.asarray(event, bool), np.asarray(risk, float)
    )


def measured(label, prediction, patient=None, fold=None):
    return Measured(*_ids(len(label), patient, fold), np.asarray(label, float), np.asarray(prediction, float))


def reader_study(rng, readers=8, cases=120, effect=1.0, reader_spread=0.0):
    """A generated crossover study. `reader_spread` is the SD of the readers' own effects, in log odds."""
    truth, ease = rng.integers(3, size=cases), rng.normal(1.2, 1.3, cases)
    model = np.where(rng.random(cases) < 0.85, truth, (truth + 1) % 3)
    names, sureness, parts = np.array(["adeno", "squamous", "benign"]), rng.uniform(0.4, 1, cases).round(3), []
    for reader in range(readers):
        skill, own = rng.normal(0, 0.4), effect + rng.normal(0, 1) * reader_spread
        for assisted in (0, 1):
            right = rng.random(cases) < 1 / (1 + np.exp(-(ease + skill + own * (assisted - 0.5))))
            columns = {
                "reader": f"R{reader}",
                "case": np.arange(cases),
                "task": np.array(["biopsy", "frozen", "resection", "origin"])[np.arange(cases) % 4],
                "condition": ("unassisted", "assisted")[assisted],
                "period": 1 + (assisted + reader) % 2,
                "experience": ("junior", "senior")[reader // 2 % 2],
                "diagnosis": names[np.where(right, truth, (truth + rng.integers(1, 3, cases)) % 3)],
                "truth": names[truth],
                "ai_prediction": names[model],
                "ai_probability": sureness,
                "seconds": np.exp(rng.normal(4.5 + skill - 0.2 * assisted, 0.4, cases)).round(1),
                "confidence": np.clip(rng.normal(7 + 0.8 * assisted, 1.3, cases).round(), 1, 10),
            }
            parts.append(pd.DataFrame(columns))
    return pd.concat(parts, ignore_index=True)


def in_browser(page, scratch):
    """Open a page in Chromium, and return its text, its pictures' widths and how far it overflows the window."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    facts = "{text: d.body.innerText, widths: [...d.images].map(i => i.naturalWidth), "
    facts += "overflow: d.documentElement.scrollWidth - d.documentElement.clientWidth}"
    script = f"const d = this.contentDocument; out.textContent = JSON.stringify({facts})"
    frame = f'<pre id="out"></pre><iframe width="1100" height="50000" src="{page.as_uri()}" onload="{script}"></iframe>'
    (scratch / "frame.html").write_text(frame)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={scratch}/browser", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(
        [browser, *flags, (scratch / "frame.html").as_uri()], capture_output=True, text=True, check=True
    )
    return json.loads(html.unescape(done.stdout.partition('<pre id="out">')[2].partition("</pre>")[0]))


def read_csv(path, **options):
    return pd.read_csv(
        path, dtype=dict.fromkeys(["slide_id", "sample_id", "patient_id", "class", "group"], str), **options
    )


def statistic_of(found, metrics=None):
    return task_of(found).statistic(found, metrics)


def headline(found):
    return task_of(found).score(found)
