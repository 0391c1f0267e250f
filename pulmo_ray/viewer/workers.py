"""Processes that work for a server.

Slides are never decoded in the server itself: cuCIM cannot be shared by threads, and a decoder may crash.
"""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from loky import BrokenProcessPool, ProcessPoolExecutor

from pulmo_ray.base.errors import WorkerError

Result = TypeVar("Result")


def _start(server: int, warm_up: Callable[[], object]) -> None:
    def end_with_server() -> None:
        while os.getppid() == server:
            time.sleep(0.5)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_server, daemon=True).start()
    warm_up()


class Workers:
    """A pool of processes, which is started again if one of them dies. Each begins with `warm_up`."""

    def __init__(self, count: int, warm_up: Callable[[], object]) -> None:
        self._count, self._warm_up = count, warm_up
        self._pool = self._new_pool()

    def _new_pool(self) -> ProcessPoolExecutor:
        arguments = os.getpid(), self._warm_up
        return ProcessPoolExecutor(self._count, initializer=_start, initargs=arguments, env={"OMP_NUM_THREADS": "1"})

    def start(self) -> None:
        """Start the processes now, so that the first request need not wait for them."""
        self._pool.submit(int)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        pool = self._pool
        try:
            return await asyncio.wrap_future(pool.submit(function, *arguments))
        except BrokenProcessPool as error:
            if pool is self._pool:
                self._pool = self._new_pool()
            raise WorkerError("Its worker crashed: a fault in a decoder, or too little memory.") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._pool.shutdown(kill_workers=True)
