"""Recognise the folders of the first release, which wrote no manifests, by how their files begin."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from pulmo_ray.base import storage
from pulmo_ray.base.names import stays_inside

_START_BYTES = 8192


def _page(title: str) -> dict[str, str]:
    return {"report.html": rf"<!doctype html>.*img-src data: file:.*<title>{title}</title>"}


_OUT_OF_FOLD = "sample_id,patient_id,fold,"
_METRICS = {"metrics.csv": "group,metric,class,value,low,high,fold_mean,fold_sd,n,patients,note\n"}
_COMPARISONS = {"comparisons.csv": "a,b,metric,class,test,difference,low,high,p,p_adjusted,value_a,"}
_EVALUATION = _METRICS | {
    "confusion.csv": "group,label,call,count\n",
    "errors.csv": "group,class,true_positives,",
    "roc.csv": "class,threshold,sensitivity,specificity\n",
    "calibration.csv": "class,predicted,observed,low,high,n\n",
    "decision_curve.csv": "class,threshold,net_benefit,treat_all\n",
    "operating_points.csv": "group,rule,class,threshold,",
    "triage.csv": "rule,class,metric,bar,",
    "survival.csv": "group,patients,events,median_follow_up,",
    "kaplan_meier.csv": "group,risk_group,",
}
_CROSS_VALIDATION = _METRICS | {
    "predictions.csv": _OUT_OF_FOLD,
    "splits.csv": "sample_id,patient_id,fold,role\n",
    "unmatched.csv": "id,row,problem\n",
}
_PREDICTION = _page("Predictions") | {
    "slides.csv": "slide_id,status,tiles,reason\n",
    "timings.csv": "slide_id,tiles,tissue,read,encode,",
}
_ANSWERS = {"answers.json": r'\{"format": \d+, "found": '}
_PNG = r".PNG.*tEXtpulmo"

# For each command: files of which any one shows that it wrote there, and its results. Each has a pattern for its start.
_LAYOUTS: dict[str, tuple[dict[str, str], dict[str, str]]] = {
    "train": (
        {"progress/fold_*.safetensors": '.{8}{".*"facts"', "history.csv": "fold,stage,epoch,"},
        _CROSS_VALIDATION | {"history.csv": "fold,stage,epoch,"},
    ),
    "sweep": (
        _page("Sweep: .*") | {"trials/*.json": r'\{"format": \d+, "validation"', "trials/*.safetensors": '.{8}{"'},
        _CROSS_VALIDATION
        | _EVALUATION
        | _COMPARISONS
        | _page("Sweep: .*")
        | {
            "leaderboard.csv": "encoder,aggregator,",
            "selection.csv": "fold,encoder,aggregator,",
            "baselines.csv": "model,metric,value,",
            "baselines/*.csv": _OUT_OF_FOLD,
            "configurations/*.csv": _OUT_OF_FOLD,
            "tensorboard/*/events.out.tfevents.0.pulmo": "",
        },
    ),
    "predict": (_ANSWERS | _page("Predictions"), _PREDICTION),
    "run (external cohort)": (_ANSWERS | _page("Predictions"), _PREDICTION | _EVALUATION),
    "evaluate": (_page("Evaluation"), _page("Evaluation") | _EVALUATION),
    "compare": (_page("Comparison"), _page("Comparison") | _COMPARISONS),
    "check": (
        _page("Slide check") | {"masks/*.png": _PNG},
        _page("Slide check")
        | {"slides.csv": "slide_id,status,reader,scanner,", "findings.csv": "kind,finding\n", "masks/*.png": _PNG},
    ),
    "pretrain": ({"slides.csv": "slide_id,status,tiles,reason,path,fingerprint\n"},) * 2,
    "extract": ({"slides.csv": "slide_id,encoder,status,tiles,dropped_tiles,mpp,reader,reason,precision,path\n"},) * 2,
    "convert": ({"model.json": r'\{.*"patients": \{\},'}, {}),
    "run": (
        {"settings.json": r'\{\s*"format": 1,\s*"versions"'},
        _page("Study report")
        | {"settings.json": r'\{\s*"format": 1,\s*"versions"', "summary.csv": "task,cohort,metric,value,"},
    ),
    "readers assign": (
        _page("Reader study schedule"),
        _page("Reader study schedule") | {"allocation.csv": "reader,", "schedule.csv": "reader,"},
    ),
    "readers analyse": (_page("Reader study"), _page("Reader study") | {"results.csv": "analysis,group,estimate,"}),
}


def _matching(folder: str, files: dict[str, str]) -> Iterator[str]:
    """Yield the paths that have one of these names, in which `*` is any text, and that begin as they should."""
    for name, start in files.items():
        prefix, star, suffix = name.partition("*")
        if star:
            listed = storage.list_files(storage.parent(storage.join(folder, prefix)))
        else:
            listed = list(filter(None, [storage.stat(storage.join(folder, name))]))
        for file in listed:
            path = file.url.removeprefix(storage.join(folder, ""))
            if path.startswith(prefix) and path.endswith(suffix) and file.size:
                text = storage.read_range(file.url, 0, min(file.size, _START_BYTES)).decode("latin-1")
                if re.match(start, text, re.DOTALL):
                    yield path


def _figures(folder: str) -> Iterator[str]:
    """The page holds a copy of each of its figures."""
    page = storage.read(storage.join(folder, "report.html"))
    for path in _matching(folder, {"figures/*.svg": ""}):
        if b',%s"' % base64.b64encode(storage.read(storage.join(folder, path))) in page:
            yield path


def _answered(folder: str) -> Iterator[str]:
    """List the files of a prediction. answers.json names each model's subfolder, and its pictures."""
    starts = {"png": _PNG, "geojson": r'\{"type":"FeatureCollection"', "jpg": "\xff\xd8"}
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        for model, answers in json.loads(storage.read_if_there(storage.join(folder, "answers.json")))["found"].items():
            files = {"predictions.csv": "sample_id,patient_id,(?!fold)"}
            for answer in answers.values():
                for path in answer["pictures"]:
                    if re.fullmatch(r"heatmaps/[^/*]+\.(png|geojson)|top_tiles/[^/*]+\.jpg", path):
                        files[path] = starts[path.rpartition(".")[2]]
            files = {f"{model}/{path}" if model else path: start for path, start in files.items()}
            yield from _matching(folder, {path: start for path, start in files.items() if stays_inside(path)})


def recognise_files(folder: str, command: str) -> set[str] | None:
    """Return the results that `command` wrote in `folder`, or None if nothing shows that it wrote there."""
    if command == "export":
        return set(_matching(folder, {"features_*.h5": r".HDF.*pulmo_ray"}))
    marks, results = _LAYOUTS.get(command, ({}, {}))
    if not any(_matching(folder, marks)):
        return None
    paths = set(_matching(folder, results))
    if "report.html" in paths:
        paths.update(_figures(folder))
    if "splits.csv" in paths:
        paths.add("notes.txt")
    if "answers.json" in marks:
        paths.update(_answered(folder))
    masks = [path.removeprefix("masks/").removesuffix(".png") for path in paths if path.startswith("masks/")]
    return paths | {f"previews/{name}.jpg" for name in masks}
