"""The cluster's nodes: which there are, which it can add, and which were lost."""

import time
from collections.abc import Iterator
from functools import cache
from typing import Any

from pulmo_ray.base.allocation import usable_cpus, usable_memory
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.executor import Node, Workers
from pulmo_ray.base.gpus import NO_GPU, settle_device, try_gpu, usable_device
from pulmo_ray.base.outcome import say
from pulmo_ray.pipelines.runtime.compat import cluster_status
from pulmo_ray.pipelines.runtime.session import is_in_process, is_private

# An autoscaler answers within a few seconds. Where it cannot add a node, someone may still start one by hand.
_ANSWER_S, _BY_HAND_S, _REMIND_S = 15, 60, 60
# Spot capacity comes and goes, but a quota or a wrong image stays.
_LAUNCHING_S = 1800
_GIVEN_UP_S = 180


def live_nodes() -> dict[str, Node]:
    import ray

    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {name: Node(int(r.get("CPU", 0)), int(r.get("GPU", 0)), r.get("memory", 0)) for name, r in alive.items()}


def _is_elastic() -> bool:
    """Tell whether the cluster has an autoscaler.

    Autoscalers give each node a cloud instance; a node that was started by hand has none.
    """
    return not is_private() and any(node.instance_id for node in cluster_status().cluster_resource_state.node_states)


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
            state, now = cluster_status().autoscaling_state, time.monotonic()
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
    """Ask the autoscaler for a GPU. That is done once, since an answer takes seconds."""
    return _is_elastic() and _obtain("GPU", 0)


def _this_machine(asked: str) -> Workers:
    device = usable_device(asked)
    return Workers(device, [Node(usable_cpus(), int(device == "cuda"), usable_memory())])


@cache
def _tried_on_gpu_worker(session: str) -> tuple[str, float]:
    """Try a kernel on a GPU worker, since Ray counts cards that torch may not be able to use."""
    import ray

    try:
        return ray.get(ray.remote(num_cpus=0, num_gpus=0.01, max_calls=1)(try_gpu).remote())
    except ray.exceptions.RayError as error:
        return f"a worker crashed on its first kernel ({str(error).strip().splitlines()[-1]}).", 0


def find_workers(device: str) -> Workers:
    """Settle the device, and wait for a first node that has it. auto takes GPUs if the cluster has or can add any."""
    if is_in_process():
        return _this_machine(device)
    import ray

    asked, session = device, ray.get_runtime_context().get_session_name()
    if device == "auto":
        device = "cuda" if _has("GPU") or _can_add_gpu(session) else "cpu"
    resource = "GPU" if device == "cuda" else "CPU"
    if not _has(resource):
        if is_private():
            raise InputError(NO_GPU)
        if not _obtain(resource, _BY_HAND_S):
            raise InputError(
                f"The cluster has no node with a {resource}, and no autoscaler adds one. Give it such a node type"
                f"{(', or use --device cpu' if device == 'cuda' else '')}."
            )
    problem, memory = _tried_on_gpu_worker(session) if device == "cuda" else ("", 0.0)
    if device == "cuda" and settle_device(asked, problem) == "cpu":
        return find_workers("cpu")
    return Workers(device, [node for node in live_nodes().values() if node.cpus], _is_elastic(), memory)


def count_lost_nodes(wait: bool) -> int:
    """Count the nodes that have died.

    Ray takes half a minute to give a node up, and a task's retries run out sooner. With `wait`, wait for that.
    """
    import ray

    if wait and not is_private():
        answers = [ray.remote(**on_node(name))(lambda: None).remote() for name in live_nodes()]
        ray.wait(answers, num_returns=len(answers), timeout=_GIVEN_UP_S)
    return sum(not node["Alive"] for node in ray.nodes())


def attempts() -> Iterator[bool]:
    """Yield once, and again after each pass in which a node was lost, so that no loss counts against the work."""
    lost = count_lost_nodes(wait=False)
    while True:
        yield True
        previous, lost = lost, count_lost_nodes(wait=True)
        if lost <= previous:  # No node was lost, so the work itself failed.
            return


def this_node() -> str:
    import ray

    return ray.get_runtime_context().get_node_id()


def on_node(node: str | None = None, soft: bool = False) -> dict[str, Any]:
    """Options that put a light task or actor on a node, by default this one. If it is lost, a `soft` one moves."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node or this_node(), soft)}
