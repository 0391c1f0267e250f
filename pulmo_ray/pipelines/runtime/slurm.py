"""Run a command on every node of a SLURM allocation. `jobs/slurm.sbatch` calls this, with the command's arguments.

Ray's own recipe ends with `ray stop`, which kills the user's other jobs too, and it takes fixed ports and whole
machines. Here each node's Ray is a child process with the allocation's limits and free ports, and only those are ended.
"""

import ipaddress
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pulmo_ray.base.outcome import say
from pulmo_ray.pipelines.runtime.compat import REACHABLE, ray_start
from pulmo_ray.pipelines.runtime.session import private_environment, ray_limits

_START, _JOIN, _WAIT = "--start-ray", "--join-ray-at", "--wait-for-nodes"
_THIS = [sys.executable, "-m", "pulmo_ray.pipelines.runtime.slurm"]
_START_S, _STOP_S = 600, 25


def _own_address() -> str:
    return socket.gethostbyname(os.environ.get("PULMO_NODE_ADDRESS") or socket.gethostname())


def _network() -> dict[str, str]:
    return {REACHABLE: "0" if ipaddress.ip_address(_own_address()).is_loopback else "1"}


@contextmanager
def _child(command: list[str], environment: dict[str, str], **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run a process, and end it when the block ends. One that is given a pipe as `stdin` ends when that is closed."""
    process = subprocess.Popen(command, env=os.environ | environment, **streams)
    try:
        yield process
    finally:
        if process.stdin:
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
        process.terminate()
        try:
            process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def _ray_node(*role: str) -> Iterator[subprocess.Popen[bytes]]:
    limits = [f"--{name.strip('_').replace('_', '-')}={value}" for name, value in ray_limits().items()]
    ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    start = [*_THIS, _START, "--block"]
    folder = f"--temp-dir={os.environ['RAY_TMPDIR']}"
    # By the time that a node is ended, its work is done.
    environment = private_environment() | _network() | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
    with _child([*start, *role, *limits, *ports, folder], environment, stdout=subprocess.DEVNULL) as process:
        yield process


def _wait_for_nodes(count: int) -> int:
    from pulmo_ray.pipelines.runtime.nodes import live_nodes
    from pulmo_ray.pipelines.runtime.session import ray_session

    with ray_session():
        while len(live_nodes()) < count:
            time.sleep(0.5)
    return 0


def _is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _start_cluster(count: int, stack: ExitStack) -> dict[str, str] | None:
    """Start Ray on every node. Return the variables by which a command joins it, or None if it did not start."""
    with socket.create_server((host := _own_address(), 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    joining, deadline = {"RAY_ADDRESS": f"{host}:{port}"} | _network(), time.monotonic() + _START_S
    nodes = [stack.enter_context(_ray_node("--head", f"--port={port}", "--include-dashboard=false"))]

    def goes_on() -> bool:
        time.sleep(0.25)
        return time.monotonic() < deadline and all(node.poll() is None for node in nodes)

    while not _is_listening(host, port):
        if not goes_on():
            return None
    others = [f"--nodes={count - 1}", f"--ntasks={count - 1}", f"--exclude={os.environ['SLURMD_NODENAME']}"]
    others += [f"--cpus-per-task={cpus}" for cpus in [os.environ.get("SLURM_CPUS_PER_TASK")] if cpus]
    srun = ["srun", "--quiet", "--export=ALL", "--no-kill", *others, *_THIS, _JOIN, joining["RAY_ADDRESS"]]
    nodes.append(stack.enter_context(_child(srun, {}, stdin=subprocess.PIPE)))
    with _child([*_THIS, _WAIT, str(count)], joining) as waiting:
        while waiting.poll() is None:
            if not goes_on():
                return None
    return None if waiting.returncode else joining


def _work_until_released(node: subprocess.Popen[bytes]) -> int:
    """Wait for the end of stdin, which srun passes on to every node. A signal to srun would kill them outright."""
    while node.poll() is None:
        if select.select([sys.stdin], [], [], 0.5)[0]:
            return 0
    return node.returncode


def main(arguments: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if arguments[:1] == [_START]:
        ray_start(_own_address(), arguments[1:])
        return 0
    if arguments[:1] == [_WAIT]:
        return _wait_for_nodes(int(arguments[1]))
    if not os.environ.get("SLURM_GPUS_ON_NODE"):  # Ray would take the GPUs of other jobs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ExitStack() as stack:
        # The paths of Ray's sockets may not pass 107 bytes, which a cluster's own TMPDIR often would.
        scratch = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        os.environ["RAY_TMPDIR"] = stack.enter_context(scratch)
        if arguments[:1] == [_JOIN]:
            return _work_until_released(stack.enter_context(_ray_node(f"--address={arguments[1]}")))
        os.environ.pop("RAY_ADDRESS", None)
        count = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        if (joining := _start_cluster(count, stack) if count > 1 else {}) is None:
            say(f"pulmo: Ray did not start on all {count} nodes. They must reach each other at {_own_address()}.")
            return 1
        status = stack.enter_context(_child([sys.executable, "-m", "pulmo_ray", *arguments], joining)).wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
