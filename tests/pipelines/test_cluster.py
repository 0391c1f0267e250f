import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from pulmo_ray.pipelines.runtime.session import IN_PROCESS
from tests.autoscaling import autoscaling
from tests.support import make_slide

ROOT = Path(__file__).parents[2]
FIND = """
from pulmo_ray.pipelines.runtime import nodes, session
nodes._BY_HAND_S = 3
with session.ray_session():
    found = nodes.find_workers("auto")
    print(found.device, found.elastic, found.gpus)
    try:
        nodes.find_workers("cuda")
    except nodes.InputError as error:
        print(error)
"""


@pytest.fixture(autouse=True)
def with_ray(monkeypatch):
    monkeypatch.setenv(IN_PROCESS, "0")


def found_on(cluster):
    env = cluster.env | {"RAY_ADDRESS": cluster.address}
    done = subprocess.run([sys.executable, "-c", FIND], env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.own_ray
def test_a_cluster_that_can_add_a_gpu_does_and_one_that_torch_cannot_use_is_not_taken():
    """The node only claims a GPU."""
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU would be found")
    with autoscaling({"decode": ({"CPU": 2}, 1), "gpu": ({"CPU": 2, "GPU": 1}, 1)}) as cluster:
        device, refusal = found_on(cluster)
        assert device == "cpu True 1" and "--device cuda: the GPU cannot be used" in refusal


@pytest.mark.accept
def test_one_that_cannot_says_so_and_runs_jobs_on_cpus(tiny, tmp_path):
    with autoscaling({"cpu": ({"CPU": 2}, 1)}) as cluster:
        device, refusal = found_on(cluster)
        assert device == "cpu True 0" and "no autoscaler adds one" in refusal
        slide = make_slide(tmp_path / "a.svs")
        job = cluster.submit("pulmo", "extract", slide, "--encoder", tiny, "--out", tmp_path / "store")
        log = job.communicate()[0]
        assert job.returncode == 0 and "12 tiles" in log and cluster.env["RAY_AUTH_TOKEN"] not in log


def test_results_are_not_written_into_a_jobs_own_folder(pulmo):
    out = "/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1/out"
    assert "deleted when the job ends" in pulmo("check", "slides", "--out", out, status=2).err


def test_cluster_yaml_passes_rays_validation():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert (
        config["auth_mode"] == "token"
        and "0.0.0.0" not in json.dumps(config)
        and "pip install" not in json.dumps(config)
    )
    assert all(kind["node_config"]["ImageId"] for kind in config["available_node_types"].values())
    assert not any(kind.get("min_workers") for kind in config["available_node_types"].values())
    with pytest.raises(Exception, match="max_wokers"):
        validate_config(config | {"max_wokers": 1})


def test_the_job_files_are_valid_and_pin_our_ray():
    from ray.runtime_env import RuntimeEnv

    job = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
    for text in (job["runtimeEnvYAML"], (ROOT / "jobs/runtime_env.yaml").read_text()):
        assert RuntimeEnv(**yaml.safe_load(text)).env_vars()["PYTHONUNBUFFERED"] == "1"
    assert f"ray=={job['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert {group["minReplicas"] for group in job["rayClusterSpec"]["workerGroupSpecs"]} == {0}
