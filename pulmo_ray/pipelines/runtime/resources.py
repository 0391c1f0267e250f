"""How many workers of which size fit the cluster."""

from dataclasses import dataclass

from pulmo_ray.base.executor import Workers


@dataclass(frozen=True)
class Layout:
    """How many readers and encoders run, and of which size.

    `cpus` and `gpus` are what one encoder books, and `threads` what it uses. None means as many as Ray can get.
    """

    device: str
    encoders: int | None
    threads: int
    cpus: float
    gpus: float
    readers: int | None
    reader_cpus: float


def plan_layout(workers: Workers, weight_bytes: int, slide_bytes: int, remote: bool) -> Layout:
    """Fit readers and encoders to the workers.

    Encoders book less than they use: were no CPU left for a reader, Ray Data would wait for ever.
    """
    # With two readers to a core, one downloads its next slide while the other decodes.
    per_core = 2 if remote else 1
    nodes, cpus, gpus = workers.nodes, workers.cpus, workers.gpus
    if workers.device == "cuda":
        if workers.elastic:
            return Layout("cuda", None, 2, 0.25, 1, None, 0.75 / per_core)
        return Layout("cuda", gpus, 2, 0.25, 1, max(cpus - gpus, 1) * per_core, 0.5 / per_core)
    # One thread to an encoder is fastest, for as many copies of the model as memory holds.
    footprint = 1e9 + 2.5 * weight_bytes
    copies = [max(min(node.cpus, int(0.8 * node.memory / footprint)), 1) for node in nodes]
    threads = min(max(n.cpus // c for n, c in zip(nodes, copies, strict=True)), workers.smallest)
    if workers.elastic:
        return Layout("cpu", None, threads, 0.75 * threads, 0, None, 0.25)
    encoders = sum(min(node.cpus // threads, count) for node, count in zip(nodes, copies, strict=True))
    # An encoder takes seconds to start, which a job of a few megabytes does not repay: fewer then share the cores.
    if (needed := 1 + int(slide_bytes * weight_bytes / 5e14)) < encoders:
        encoders, threads = needed, max(min(cpus // needed, 4, workers.smallest), threads)
    return Layout("cpu", encoders, threads, 0.75 * threads, 0, -(-cpus // 8) * per_core, 0.125)


def readers_alone(remote: bool) -> Layout:
    return Layout("cpu", 0, 1, 0, 0, None, 0.5 if remote else 1)
