"""Refuse paths that a cluster's other nodes cannot see."""

from collections.abc import Iterable

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, PulmoError
from pulmo_ray.base.storage import File
from pulmo_ray.pipelines.runtime.nodes import live_nodes, on_node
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
    """Refuse files that a worker cannot see.

    Every node that takes work looks for one file from each of the first folders.
    """
    if is_private():
        return
    import ray

    probes = list({storage.parent(file.url): file for file in files}.values())[:_PROBED_FOLDERS]
    look, nodes = ray.remote(_unseen), [name for name, node in live_nodes().items() if node.cpus]
    for unseen in filter(None, ray.get([look.options(**on_node(name, soft=True)).remote(probes) for name in nodes])):
        raise InputError(
            f"Not every node of the cluster can see {unseen}. Use a bucket that all have keys to, or a disk that all "
            "mount at the same path."
        )


def require_shared(folder: str) -> None:
    """Refuse a folder that workers write to, unless they all share it."""
    storage.write(marker := storage.draft_in(folder), b"")
    try:
        require_visible([File(marker, 0, "")])
    except InputError as error:
        raise InputError(str(error).replace(marker, folder)) from None
    finally:
        storage.delete(marker)
