"""The cluster's nodes: which there are, which it can add, and which were lost."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from pulmo_ray.base.errors import InputError
from pulmo_ray.base.outcome import say
from pulmo_ray.pipelines.runtime.session import is_private

# An autoscaler answers within a few seconds. Where it cannot add a node, someone may still start one by hand.
_ANSWER_S, _BY_HAND_S, _REMIND_S = 15, 60, 60
# Spot capacity comes and goes, but a quota or a wrong image stays.
_LAUNCHING_S = 1800
_GIVEN_UP_S = 180


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory: float


@dataclass(frozen=True)
class Workers:
    """The `nodes` that can take work now. An `elastic` cluster has an autoscaler that may add more."""

    device: str
    nodes: list[Node]
    elastic: bool = False

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes)

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def smallest(self) -> int:
        """The cores of the smallest node."""
        return min(node.cpus for node in self.nodes)


def live_nodes() -> dict[str, Node]:
    import ray

    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {name: Node(int(r.get("CPU", 0)), int(r.get("GPU", 0)), r.get("memory", 0)) for name, r in alive.items()}


def _status() -> Any:
    """Ray's parsed form of this reply leaves out the requests that the autoscaler has found infeasible."""
    import ray
    from ray.core.generated import autoscaler_pb2

    reply = ray._private.worker.global_worker.gcs_client.get_cluster_status(30)  # type: ignore[attr-defined]
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def _is_elastic() -> bool:
    """Autoscalers give each node a cloud instance; a node that was started by hand has none."""
    return not is_private() and any(node.instance_id for node in _status().cluster_resource_state.node_states)


def _has(resource: str) -> bool:
    return any(node.gpus if resource == "GPU" else node.cpus for node in live_nodes().values())


def _obtain(resource: str, patience: float) -> bool:
    """Ask for one CPU or GPU. Wait while a node is on its way, and for `patience` seconds once none is."""
    import ray

    # A group, since a task that cannot be placed makes Ray print a warning.
    request = ray.util.placement_group([{resource: 0.01}])
    started = coming = reminded = time.monotonic()
    try:
        while not _has(resource):
            state, now = _status().autoscaling_state, time.monotonic()
            if state.pending_instance_requests or state.pending_instances or state.failed_instance_requests:
                coming = now
            is_refused = any(request.id.hex() in asked.details for asked in state.infeasible_gang_resource_requests)
            if now - coming > (patience if is_refused or not _is_elastic() else max(patience, _ANSWER_S)):
                return False
            why = "".join(f" A launch failed: {failed.reason}" for failed in state.failed_instance_requests[:1])
            if now - started > _LAUNCHING_S and not state.pending_instances:
                raise InputError(f"No node with a {resource} has started in {_LAUNCHING_S // 60} minutes.{why}")
            if now - reminded > _REMIND_S:
                say(f"Waited {now - started:.0f} s for a node with a {resource}.{why}")
                reminded = now
            time.sleep(0.25)
        return True
    finally:
        ray.util.remove_placement_group(request)


@cache
def _can_add_gpu(session: str) -> bool:
    """Asked once, since an answer takes seconds."""
    return _is_elastic() and _obtain("GPU", 0)


def find_workers(device: str) -> Workers:
    """Settle the device, and wait for a first node that has it. auto takes GPUs if the cluster has or can add any."""
    import ray

    if device == "auto":
        device = "cuda" if _has("GPU") or _can_add_gpu(ray.get_runtime_context().get_session_name()) else "cpu"
    resource = "GPU" if device == "cuda" else "CPU"
    if not _has(resource):
        if is_private():
            raise InputError("--device cuda: this machine has no GPU that Ray can see. Run `pulmo doctor`.")
        if not _obtain(resource, _BY_HAND_S):
            raise InputError(
                f"The cluster has no node with a {resource}, and no autoscaler adds one. Give it such a node type"
                f"{', or use --device cpu' * (device == 'cuda')}."
            )
    return Workers(device, [node for node in live_nodes().values() if node.cpus], _is_elastic())


def _lost_nodes(ask: bool) -> int:
    """Ray takes half a minute to give a node up, and a task's retries run out sooner. To `ask` each waits for that."""
    import ray

    if ask and not is_private():
        answers = [ray.remote(**on_node(name))(lambda: None).remote() for name in live_nodes()]
        ray.wait(answers, num_returns=len(answers), timeout=_GIVEN_UP_S)
    return sum(not node["Alive"] for node in ray.nodes())


def attempts() -> Iterator[bool]:
    """Yields once, and again after each pass in which a node was lost, so that no loss counts against the work."""
    lost = -1
    while lost < (lost := _lost_nodes(ask=lost >= 0)):
        yield True


def this_node() -> str:
    import ray

    return ray.get_runtime_context().get_node_id()


def on_node(node: str | None = None, soft: bool = False) -> dict[str, Any]:
    """Options that put a light task or actor on a node, by default this one. If it is lost, a `soft` one moves."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node or this_node(), soft)}
