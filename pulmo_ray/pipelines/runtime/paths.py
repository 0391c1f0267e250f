"""Refuse paths that a cluster's other nodes cannot see."""

import uuid
from collections.abc import Iterable

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, PulmoError
from pulmo_ray.base.storage import File
from pulmo_ray.pipelines.runtime.nodes import live_nodes
from pulmo_ray.pipelines.runtime.session import enter_worker, is_private

_PROBED_FOLDERS = 20


def _unseen(files: list[File]) -> str | None:
    enter_worker()
    for file in files:
        try:
            if (found := storage.stat(file.url)) is None or found.size != file.size:
                return file.url
        except PulmoError as error:
            return str(error).rstrip(".")
    return None


def require_visible(files: Iterable[File]) -> None:
    """Every node that takes work looks for one file from each of the first folders."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if is_private():
        return
    probes = list({storage.parent(file.url): file for file in files}.values())[:_PROBED_FOLDERS]
    look = ray.remote(num_cpus=0)(_unseen)
    places = [NodeAffinitySchedulingStrategy(name, soft=True) for name, node in live_nodes().items() if node.cpus]
    for unseen in filter(None, ray.get([look.options(scheduling_strategy=at).remote(probes) for at in places])):
        raise InputError(
            f"Not every node of the cluster can see {unseen}. Use a bucket that all have keys to, or a disk that all "
            "mount at the same path."
        )


def require_shared(folder: str) -> None:
    """For a folder that workers write to."""
    storage.write(marker := storage.join(folder, f".{uuid.uuid4().hex}.tmp"), b"")
    try:
        require_visible([File(marker, 0, "")])
    except InputError as error:
        raise InputError(str(error).replace(marker, folder)) from None
    finally:
        storage.delete(marker)
