"""Ray's real autoscaler and Jobs API on loopback, with nodes that are processes of this machine."""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from pulmo_ray.pipelines.runtime.session import private_environment
from tests.s3 import free_port

HEAD = "f" * 51 + "00000"
BIN, ROOT = Path(sys.executable).parent, Path(__file__).parents[1]
# The empty config keeps Ray from asking clouds who it is.
PREPARE = 'mkdir -p "$HOME" "$TMPDIR" && echo {} > "$HOME/ray_bootstrap_config.yaml" && cd "$HOME"'


def _start(command, disk, files=()):
    """A node's command. With a `disk`, that folder is an empty one that no other node sees, but for the `files`."""
    steps = [PREPARE, *(shlex.join(["cp", "-r", str(file), disk]) for file in files)]
    steps += ["exec " + shlex.join(map(str, command))]
    if not disk:
        return ["sh", "-c", " && ".join(steps)]
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", " && ".join([f"mount -t tmpfs none {disk}", *steps])]


def _end(process):
    with suppress(psutil.Error):
        family = process.children(recursive=True)
        process.terminate()
        for member in psutil.wait_procs([process, *family], timeout=15)[1]:
            with suppress(psutil.Error):
                member.kill()


class Provider(FakeMultiNodeProvider):
    """Runs Ray's own in a new process for each node, which can then be given a disk."""

    def _create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        with self.lock:
            facts = json.dumps([self.provider_config, self._next_node_id, [node_config, tags, 1, resources, labels]])
            node = psutil.Popen(_start([sys.executable, "-m", __name__, facts], self.provider_config["disk"]))
            name = self._next_hex_node_id()
            self._nodes[name] = {"tags": {"ray-node-name": name, "ray-node-status": "up-to-date"} | tags, "node": node}

    def _terminate_node(self, node):
        _end(node["node"])


def _config(node_types, idle_minutes, port, disk):
    types = {
        name: {
            "resources": resources | {"object_store_memory": 5 * 10**8},
            "node_config": {},
            "min_workers": 0,
            "max_workers": most,
        }
        for name, (resources, most) in node_types.items()
    }
    provider = {
        "type": "external",
        "module": "tests.autoscaling.Provider",
        "disk": disk,
        "head_node_id": HEAD,
        "gcs_address": f"127.0.0.1:{port}",
        **dict.fromkeys(
            ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"], True
        ),
    }
    commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    return {
        "cluster_name": "test",
        "max_workers": sum(most for _, most in node_types.values()),
        "idle_timeout_minutes": idle_minutes,
        "provider": provider,
        "head_node_type": "ray.head.default",
        "available_node_types": {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
        | types,
        **{f"{name}_commands": [] for name in commands},
        **{"auth": {}, "file_mounts": {}, "cluster_synced_files": []},
    }


@contextmanager
def autoscaling(node_types, idle_minutes=0.5, head_files=None):
    """`node_types` gives each name its resources and its greatest number. The head takes no work.

    With `head_files`, each node has its own `disk`, for its home, caches and temporary files, and for Ray's. Those
    files are on the head's.
    """
    port, dashboard = free_port(), free_port()
    env = os.environ | private_environment()
    env |= {"RAY_AUTH_TOKEN": secrets.token_hex(16), "PATH": f"{BIN}:{os.environ['PATH']}"}
    fake = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    fake |= {"RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD, "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # Short, since sockets are made in it.
        os.mkdir(local := f"{scratch}/d")
        disk = None if head_files is None else local
        fake |= {name: f"{local}/{name}" for name in ("HOME", "PULMO_USER_HOME", "PULMO_CACHE", "TMPDIR")}
        (file := Path(scratch, "cluster.yaml")).write_text(
            yaml.safe_dump(_config(node_types, idle_minutes, port, disk))
        )
        flags = [BIN / "ray", "start", "--head", "--block", "--disable-usage-stats", "--num-cpus=0"]
        flags += [f"--autoscaling-config={file}", f"--temp-dir={local}", f"--port={port}"]
        flags += [f"--dashboard-port={dashboard}", "--dashboard-host=127.0.0.1"]
        flags += [f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}"]
        with open(f"{scratch}/log", "w") as log:
            head = psutil.Popen(_start(flags, disk, head_files or ()), env=env | fake, stdout=log, stderr=log)

        def submit(*command):
            where = f"--address=http://127.0.0.1:{dashboard}", f"--runtime-env={ROOT}/jobs/runtime_env.yaml"
            arguments = [BIN / "ray", "job", "submit", *where, "--", *map(str, command)]
            return subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

        def workers():
            """The raylet of each node but the head."""
            found = []
            for process in head.children(recursive=True):
                with suppress(psutil.Error):
                    if process.name() == "raylet" and process.status() != "zombie" and process.ppid() != head.pid:
                        found.append(process)
            return found

        try:
            while "Ray runtime started" not in (text := Path(scratch, "log").read_text()):
                assert head.poll() is None, text
                time.sleep(0.3)
            yield SimpleNamespace(address=f"127.0.0.1:{port}", env=env, disk=disk, submit=submit, workers=workers)
        finally:
            _end(head)


if __name__ == "__main__":
    config, number, arguments = json.loads(sys.argv[1])
    provider = FakeMultiNodeProvider(config, "test")
    provider._next_node_id = number
    provider.create_node_with_resources_and_labels(*arguments)
    signal.pause()
