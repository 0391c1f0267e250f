"""Every use of Ray's internals. Each has a test, so that an upgrade of Ray shows here what it breaks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Despite its name, 0 keeps Linux on loopback too.
REACHABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def reread_loopback_setting() -> None:
    """Make Ray read the loopback setting again.

    Ray reads that variable when it is first imported, which the user may have done already.
    """
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(REACHABLE, sys.platform == "linux")


@contextmanager
def printing_through(relay: Callable[[list[str], bool], None]) -> Iterator[None]:
    """Have a Ray that starts in this block hand lines to `relay`, with whether they are a worker's own output."""
    from ray._private import worker

    def printer(batch: dict[str, Any], **_: Any) -> None:
        lines = batch["lines"]
        if batch.get("pid") == "autoscaler":  # It sends its whole log, of which only the events are news.
            lines = [line for line in worker.filter_autoscaler_events(lines) if not line.startswith("Tip: ")]
        relay(lines, batch.get("pid") not in ("raylet", "autoscaler"))

    original, worker.print_to_stdstream = worker.print_to_stdstream, printer  # type: ignore[assignment]
    try:
        yield
    finally:
        worker.print_to_stdstream = original


def cluster_status() -> Any:
    """Ask the autoscaler. Ray's parsed form of its reply leaves out the requests that it has found infeasible."""
    import ray
    from ray.core.generated import autoscaler_pb2

    reply = ray._private.worker.global_worker.gcs_client.get_cluster_status(30)  # type: ignore[attr-defined]
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def blocks_of(dataset: Any) -> Iterator[Any]:
    """Yield a dataset's blocks as each is made. Its public iterators wait to fill batches."""
    import ray

    for bundle in dataset.iter_internal_ref_bundles():
        yield from ray.get(list(bundle.block_refs))


def with_backpressure(method: Any, ahead: int) -> Any:
    """Make an actor's generator pause while `ahead` of its items are unread."""
    return method.options(_generator_backpressure_num_objects=ahead)


def ray_start(own_address: str, arguments: list[str]) -> None:
    """Run `ray start` with a known address, which Ray would find by aiming a socket at a public DNS server."""
    from ray._private import ray_constants, services
    from ray.scripts.scripts import start

    ray_constants.ENABLE_RAY_CLUSTER = True  # Or else no node could join on loopback.
    services.node_ip_address_from_perspective = lambda address=None: own_address
    start([f"--node-ip-address={own_address}", *arguments])
