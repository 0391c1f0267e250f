"""What this process may use of its machine: less than all of it under SLURM, in a container, or with taskset."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _limits(controller: str, file: str) -> Iterator[list[str]]:
    """Yield the words in a file of this process's cgroup and of each above it. In version 2, `controller` is empty."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in [own, *own.parents]:
                with suppress(OSError):
                    yield (CGROUPS / controller / folder / file).read_text().split()


def _stated(name: str) -> list[int]:
    """Return a SLURM variable as a list of one number, or of none if it is unset or 0, which means no limit."""
    value = os.environ.get(name, "")
    return [int(value)] if value.isdecimal() and int(value) else []


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [int(quota) / int(period) for quota, period in _limits("", "cpu.max") if quota != "max"]
    version_1 = zip(_limits("cpu", "cpu.cfs_quota_us"), _limits("cpu", "cpu.cfs_period_us"), strict=False)
    quotas += [int(quota) / int(period) for [quota], [period] in version_1 if int(quota) > 0]
    return max(min([allowed, *map(math.floor, quotas), *_stated("SLURM_CPUS_ON_NODE")]), 1)


def memory_limit() -> int:
    """Return the most memory, in bytes."""
    files = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    megabytes = _stated("SLURM_MEM_PER_NODE") or [
        each * cpus for each in _stated("SLURM_MEM_PER_CPU") for cpus in _stated("SLURM_CPUS_ON_NODE")
    ]
    limits = [int(limit) for [limit] in files if limit != "max"] + [2**20 * size for size in megabytes]
    return min([psutil.virtual_memory().total, *limits])


def usable_memory() -> int:
    return min(psutil.virtual_memory().available, memory_limit())
