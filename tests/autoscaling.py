"""Ray's real autoscaler and Jobs API on loopback, with nodes that are processes of this machine."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import yaml

from pulmo_ray.pipelines.runtime.session import private_environment
from tests.s3 import free_port

HEAD = "f" * 51 + "00000"
BIN = Path(sys.executable).parent


def _config(node_types, idle_minutes, port):
    types = {
        name: {
            "resources": resources | {"object_store_memory": 3 * 10**8},
            "node_config": {},
            "min_workers": 0,
            "max_workers": most,
        }
        for name, (resources, most) in node_types.items()
    }
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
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
def autoscaling(node_types, idle_minutes=0.5):
    """`node_types` gives each name its resources and its greatest number. The head takes no work."""
    port, dashboard = free_port(), free_port()
    env = (
        os.environ
        | private_environment()
        | {"RAY_AUTH_TOKEN": secrets.token_hex(16), "PATH": f"{BIN}:{os.environ['PATH']}"}
    )
    fake = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    fake |= {"RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD}
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # Short, since sockets are made in it.
        (file := Path(scratch, "cluster.yaml")).write_text(yaml.safe_dump(_config(node_types, idle_minutes, port)))
        flags = ["--head", "--block", "--num-cpus=0", "--disable-usage-stats", f"--autoscaling-config={file}"]
        flags += [
            f"--port={port}",
            f"--dashboard-port={dashboard}",
            "--dashboard-host=127.0.0.1",
            f"--temp-dir={scratch}",
        ]
        flags += [f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}"]
        with open(f"{scratch}/log", "w") as log:
            head = psutil.Popen([BIN / "ray", "start", *flags], env=env | fake, cwd=scratch, stdout=log, stderr=log)

        def submit(*command, **options):
            where = (
                f"--address=http://127.0.0.1:{dashboard}",
                f"--runtime-env={Path(__file__).parents[1]}/jobs/runtime_env.yaml",
            )
            arguments = [BIN / "ray", "job", "submit", *where, "--", *map(str, command)]
            return subprocess.Popen(
                arguments, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
            )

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
            yield SimpleNamespace(address=f"127.0.0.1:{port}", env=env, submit=submit, workers=workers)
        finally:
            family = head.children(recursive=True)
            head.terminate()
            for process in psutil.wait_procs([head, *family], timeout=15)[1]:
                with suppress(psutil.Error):
                    process.kill()
