import os

import psutil
import pytest

from pulmo_ray.base import allocation
from pulmo_ray.pipelines.runtime.session import ray_limits

GB = 2**30


@pytest.mark.parametrize(
    ("own", "files", "variables", "cpus", "gigabytes"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/cpu.max": "max 100000"}, {}, 32, 256),
        ("0::/a/b", {"a/memory.max": 8 * GB, "a/b/memory.max": "max", "a/b/cpu.max": "450000 100000"}, {}, 4, 8),
        (
            "4:memory:/job\n3:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": 2 * GB,
                "cpu/job/cpu.cfs_quota_us": 50,
                "cpu/job/cpu.cfs_period_us": 100,
            },
            {},
            1,
            2,
        ),
        ("0::/", {}, {"SLURM_CPUS_ON_NODE": "6", "SLURM_MEM_PER_CPU": "1024"}, 6, 6),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "0"}, 32, 256),
    ],
)
def test_ray_keeps_to_affinity_cgroups_and_slurm(own, files, variables, cpus, gigabytes, tmp_path, monkeypatch):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(allocation, "CGROUPS", tmp_path)
    monkeypatch.setattr(allocation, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)))
    machine = psutil.virtual_memory()._replace(total=256 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    limits = ray_limits()
    assert limits["num_cpus"] == cpus
    assert limits.get("_memory", 256 * GB) + limits.get("object_store_memory", 0) == gigabytes * GB
