"""What a scheduler needs of whatever runs its jobs: Ray tasks, Ray Tune, Ray Train, or this process."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pulmo_ray.base.errors import PulmoError
from pulmo_ray.base.storage import File


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory: float


@dataclass(frozen=True)
class Workers:
    """The `nodes` that can take work now. An `elastic` cluster has an autoscaler that may add more.

    `gpu_memory` is that of one card, in bytes.
    """

    device: str
    nodes: list[Node]
    elastic: bool = False
    gpu_memory: float = 0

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


@dataclass(frozen=True)
class Booking:
    """What each job gets.

    Attributes:
        threads: Its threads.
        gpus: Its share of a GPU.
        at_once: The most jobs that are worth running side by side.
        is_light: Whether jobs need so little memory that several may share a core.
    """

    threads: int
    gpus: float
    at_once: int
    is_light: bool


class Job(Protocol):
    @property
    def title(self) -> str:
        """Its name in a message."""

    @property
    def facts(self) -> dict[str, Any]:
        """Its settings, for experiment trackers."""

    def run(self, threads: int) -> dict[str, float]:
        """Do the work, save it, and return its scores."""


class Weights(Protocol):
    def received(self) -> AbstractContextManager[tuple[Path, ...]]:
        """Make the files available on this node."""


# It is told the number of each job that ends, with its failure or None.
Ended = Callable[[int, PulmoError | None], None]


class Executor(Protocol):
    workers: Workers

    def run_on_driver(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """From a job, call a function on the node that the command runs on. Only that node may see the output."""

    def require_visible(self, files: Iterable[File]) -> None:
        """Refuse files that the workers cannot read."""

    def share_weights(self, files: Sequence[Path], digest: str) -> Weights:
        """Send files to the workers, once for each node."""

    def run(self, jobs: Sequence[Job], booking: Booking, ended: Ended, waiting: Callable[[], None]) -> None:
        """Run every job, trying again after a crash. `waiting` is called now and then meanwhile."""


# Nothing is started until there is work for it. It is told whether that work is small.
OpenExecutor = Callable[[bool], AbstractContextManager[Executor]]


def run_here(call: Callable[..., Any], *arguments: Any) -> Any:
    return call(*arguments)
