"""How many workers of which size fit the cluster."""

from dataclasses import dataclass

from pulmo_ray.base.errors import InputError
from pulmo_ray.pipelines.runtime.session import is_private


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory: float


@dataclass(frozen=True)
class Layout:
    """`cpus` and `gpus` are what one encoder books, and `threads` what it uses. None means as many as Ray can get."""

    device: str
    encoders: int | None
    threads: int
    cpus: float
    gpus: int
    readers: int | None
    reader_cpus: float


def live_nodes() -> dict[str, Node]:
    import ray

    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {name: Node(int(r.get("CPU", 0)), int(r.get("GPU", 0)), r.get("memory", 0)) for name, r in alive.items()}


def choose_device(requested: str, nodes: list[Node]) -> str:
    has_gpu = any(node.gpus for node in nodes)
    if requested == "cuda" and not has_gpu and is_private():
        raise InputError("--device cuda: this machine has no GPU that Ray can see. Run `pulmo doctor`.")
    return requested if requested != "auto" else "cuda" if has_gpu else "cpu"


def plan_layout(nodes: list[Node], device: str, weight_bytes: int, slide_bytes: int, remote: bool) -> Layout:
    """Encoders book less than they use: were no CPU left for a reader, Ray Data would wait for ever."""
    # With two readers to a core, one downloads its next slide while the other decodes.
    per_core = 2 if remote else 1
    workers = [node for node in nodes if node.cpus]
    cpus, gpus = sum(node.cpus for node in workers), sum(node.gpus for node in workers)
    if device == "cuda":
        if is_private():
            return Layout(device, gpus, 2, 0.25, 1, max(cpus - gpus, 1) * per_core, 0.5 / per_core)
        return Layout(device, None, 2, 0.25, 1, None, 0.75 / per_core)
    if not workers:  # An autoscaling cluster that has no workers yet.
        return Layout(device, None, 1, 0.75, 0, None, 0.25)
    # One thread to an encoder is fastest, for as many copies of the model as memory holds.
    footprint = 1e9 + 2.5 * weight_bytes
    copies = [max(min(node.cpus, int(0.8 * node.memory / footprint)), 1) for node in workers]
    threads = min(max(n.cpus // c for n, c in zip(workers, copies, strict=True)), *(node.cpus for node in workers))
    encoders = sum(min(node.cpus // threads, count) for node, count in zip(workers, copies, strict=True))
    # An encoder takes seconds to start, which a job of a few megabytes does not repay: fewer then share the cores.
    if (needed := 1 + int(slide_bytes * weight_bytes / 5e14)) < encoders:
        encoders, threads = needed, max(min(cpus // needed, 4, *(node.cpus for node in workers)), threads)
    return Layout(device, encoders, threads, 0.75 * threads, 0, -(-cpus // 8) * per_core, 0.125)


def readers_alone(remote: bool) -> Layout:
    return Layout("cpu", 0, 1, 0, 0, None, 0.5 if remote else 1)
