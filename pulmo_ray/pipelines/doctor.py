"""`pulmo doctor`: what this machine can compute, read and download."""

import importlib
import os
import platform
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pandas as pd
import psutil
import torch

from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.devices import fast_precisions
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.native_output import capture_native_output
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.config.options import DoctorConfig
from pulmo_ray.encoders import weights
from pulmo_ray.encoders.catalogue import CATALOGUE, EncoderSpec
from pulmo_ray.pipelines.list_models import as_text
from pulmo_ray.slides import cucim_reader  # noqa: F401  (keeps cuCIM's log out of the working folder)

_MODULES = {
    "cucim.clara": "fast SVS and tiled TIFF; without it, OpenSlide reads them",
    "openslide": "NDPI, MRXS, SCN, Philips, BIF, VMS, CZI and DICOM",
    "tifffile": "OME-TIFF and plain TIFF",
    "kfbslide": "KFB",
    "opensdpc": "SDPC",
    "triton": "Mamba's scan and compiled encoders on a GPU",
}


def run(config: DoctorConfig) -> Outcome:
    rows = [
        *_machine(),
        *(("module", name.partition(".")[0], f"{_loads(name)}: {use}") for name, use in _MODULES.items()),
    ]
    with ThreadPoolExecutor(4) as pool:
        states = pool.map(lambda spec: _access(spec, config.offline), CATALOGUE.values())
        rows += [("weights", name, state) for name, state in zip(CATALOGUE, states, strict=True)]
    table = pd.DataFrame(rows, columns=["kind", "name", "state"])
    return Outcome(as_text(table), table)


def _machine() -> Iterator[tuple[str, str, str]]:
    versions = ", ".join(f"{name} {version(name)}" for name in ("pulmo-ray", "ray", "torch", "timm"))
    yield "software", "python", f"{platform.python_version()}, {versions}"
    speed = "bf16" if fast_precisions("cpu") else "no bf16, so models run in float32"
    yield "device", "cpu", f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB, {speed}"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield "device", f"cuda:{index}", f"{card.name}, {card.total_memory / 1e9:.0f} GB"
    if not torch.cuda.device_count():
        yield "device", "cuda", "no GPU or driver found" if torch.version.cuda else "this torch has no CUDA"
    yield "disk", "cache", f"{cache_home()}, {shutil.disk_usage(cache_home()).free / 1e9:.0f} GB free"


def _loads(name: str) -> str:
    try:
        with capture_native_output():
            importlib.import_module(name)
    except ModuleNotFoundError:
        return "not installed"
    except (ImportError, OSError, RuntimeError) as error:
        return f"does not load ({error})"
    return "ready"


def _access(spec: EncoderSpec, offline: bool) -> str:
    if weights.find_cached(spec):
        return "downloaded"
    if offline:
        return "not downloaded"
    try:
        weights.fetch(spec, dry_run=True)
    except InputError as error:
        return str(error).partition("; or pass")[0]
    return "can be downloaded"
