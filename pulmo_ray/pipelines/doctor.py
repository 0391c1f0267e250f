"""`pulmo doctor`: what this machine can compute, read and download."""

import importlib
import platform
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pandas as pd
import torch

from pulmo_ray.base.allocation import memory_limit, usable_cpus
from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.devices import fast_precisions, prepare_process
from pulmo_ray.base.errors import InputError, pluralize
from pulmo_ray.base.executor import Node
from pulmo_ray.base.gpus import try_gpu
from pulmo_ray.base.log import log
from pulmo_ray.base.native_output import capture_native_output
from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.checks.results import Finding
from pulmo_ray.config.options import DoctorConfig
from pulmo_ray.encoders import weights
from pulmo_ray.encoders.catalogue import CATALOGUE, EncoderSpec
from pulmo_ray.pipelines.list_models import as_text
from pulmo_ray.pipelines.runtime.nodes import find_workers, live_nodes, on_node
from pulmo_ray.pipelines.runtime.session import enter_worker, is_in_process, ray_session
from pulmo_ray.slides import cucim_reader  # noqa: F401  (keeps cuCIM's log out of the working folder)

_MOST_THREADS = 8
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
    failures = []
    for node, findings in _proofs(config) if config.run else ():
        rows += [(node, found.name, f"{'FAILED' if found.remedy else 'ok'}: {found.facts}") for found in findings]
        failures += [f"{node}, {found.name}: {found.facts}. {found.remedy}" for found in findings if found.remedy]
    table = pd.DataFrame(rows, columns=["kind", "name", "state"])
    return Outcome(as_text(table), table, failures)


def _prove(node: Node) -> list[Finding]:
    """Check the node that this runs on."""
    from pulmo_ray.checks.device import DeviceChecks
    from pulmo_ray.checks.reading import check_reading

    if not is_in_process():
        enter_worker()
    prepare_process(1)
    findings = list(check_reading())
    prepare_process(min(node.cpus, _MOST_THREADS))
    if node.gpus and (problem := try_gpu()[0]):
        findings.append(Finding("the GPU", problem.rstrip("."), "Upgrade the driver, or install a torch that fits it."))
    if node.gpus and not problem:
        checks = DeviceChecks("cuda", ["resnet50", "uni"], ["abmil", "hila"], 512, 4096, compiles=True)
    else:
        checks = DeviceChecks("cpu", ["resnet50", "kaiko-s16"], ["abmil"], 8, 256)
    return [*findings, *checks.run()]


def _proofs(config: DoctorConfig) -> Iterator[tuple[str, list[Finding]]]:
    """Check one node of each kind, through Ray. An autoscaler is asked for a first node only."""
    with ray_session(config.address):
        workers = find_workers(config.device)
        nodes = {"": workers.nodes[0]} if is_in_process() else {n: own for n, own in live_nodes().items() if own.cpus}
        kinds = {(node.cpus, node.gpus * (config.device != "cpu")): name for name, node in nodes.items()}
        for (cpus, gpus), name in kinds.items():
            node, title = Node(cpus, gpus, 0), pluralize(cpus, "core") + (f", {pluralize(gpus, 'GPU')}" if gpus else "")
            say(f"Checking a node of {title}.")
            yield title, _prove_on(name, node) if name else _prove(node)


def _prove_on(name: str, node: Node) -> list[Finding]:
    import ray

    try:
        return ray.get(ray.remote(**on_node(name), num_gpus=min(node.gpus, 1), max_retries=0)(_prove).remote(node))
    except ray.exceptions.RayError as error:
        log.debug("A node's check failed:", exc_info=True)
        remedy = "Install the same pulmo_ray on every node, and give each core 2 GB of memory."
        return [Finding("a worker", str(error).strip().splitlines()[-1], remedy)]


def _machine() -> Iterator[tuple[str, str, str]]:
    versions = ", ".join(f"{name} {version(name)}" for name in ("pulmo-ray", "ray", "torch", "timm"))
    yield "software", "python", f"{platform.python_version()}, {versions}"
    speed = "bf16" if fast_precisions("cpu") else "no bf16, so models run in float32"
    yield "device", "cpu", f"{usable_cpus()} cores, {memory_limit() / 1e9:.0f} GB, {speed}"
    for index in range(torch.cuda.device_count()):
        problem, memory = try_gpu(index)
        state = (
            f"cannot be used: {problem}" if problem else f"{torch.cuda.get_device_name(index)}, {memory / 1e9:.0f} GB"
        )
        yield "device", f"cuda:{index}", state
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
