"""The stages of a stream on actors that stay alive between items. Ray Data starts its actors anew for each input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Self

from pulmo_ray.base.errors import TRIES
from pulmo_ray.pipelines.runtime.compat import with_backpressure
from pulmo_ray.pipelines.runtime.failures import unwrapped
from pulmo_ray.pipelines.runtime.resources import Layout
from pulmo_ray.pipelines.runtime.session import enter_worker, is_in_process
from pulmo_ray.pipelines.runtime.stream import stream_in_process

_AHEAD, _RESTART_TRIES = 4, 20


class _Stage:
    def __init__(self, make: Callable[[], Callable[[Any], Any]]) -> None:
        enter_worker()
        self._make, self._work = make, None

    def ready(self) -> Any:
        """Wait until the worker can take work.

        Also after a restart. Errors raised here reach the caller whole, unlike those of `__init__`.
        """
        self._work = self._work or self._make()  # type: ignore[assignment]

    def one(self, item: Any) -> Any:
        self.ready()
        return self._work(item)  # type: ignore[misc]

    def many(self, item: Any) -> Iterator[Any]:
        yield from self.one(item)


class InProcessPool(AbstractContextManager["InProcessPool"]):
    """A `WarmPool` without Ray."""

    def __init__(self, make_reader: Callable[[], Any], layout: Layout, make_actor: Callable[[], Any]) -> None:
        self._read, self._process = make_reader(), make_actor()

    def __exit__(self, *_: object) -> None:
        pass

    def stream(self, unfinished: Callable[[], Sequence[Any]]) -> Iterator[Any]:
        return stream_in_process(unfinished(), self._read, lambda: self._process)


def warm_pool(
    make_reader: Callable[[], Any], layout: Layout, make_actor: Callable[[], Any]
) -> "WarmPool | InProcessPool":
    return (InProcessPool if is_in_process() else WarmPool)(make_reader, layout, make_actor)


class WarmPool:
    """Readers and actors that have done their imports and loaded their models before the first item comes."""

    def __init__(
        self,
        make_reader: Callable[[], Callable[[Any], Iterable[Any]]],
        layout: Layout,
        make_actor: Callable[[], Callable[[Any], Any]],
    ) -> None:
        import ray

        stage: Any = ray.remote(max_restarts=-1)(_Stage)
        self._readers = [
            stage.options(num_cpus=layout.reader_cpus).remote(make_reader) for _ in range(layout.readers or 1)
        ]
        self._actors = [
            stage.options(num_cpus=layout.cpus, num_gpus=layout.gpus).remote(make_actor)
            for _ in range(layout.encoders or 1)
        ]

    def __enter__(self) -> Self:
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _wait_until_ready(self) -> None:
        import ray

        # With retries, a call waits for an actor that is restarting. Without, it fails at once.
        calls = [actor.ready.options(max_task_retries=_RESTART_TRIES) for actor in self._readers + self._actors]
        with unwrapped():
            ray.get([call.remote() for call in calls])

    def __exit__(self, *_: object) -> None:
        import ray

        for actor in self._readers + self._actors:
            ray.kill(actor)

    def stream(self, unfinished: Callable[[], Sequence[Any]]) -> Iterator[Any]:
        """Stream items as `stream` does: what is unfinished afterwards has crashed every time."""
        import ray

        for _ in range(TRIES):
            with suppress(ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError), unwrapped():
                yield from self._pass(unfinished())
                return
            self._wait_until_ready()

    def _pass(self, items: Sequence[Any]) -> Iterator[Any]:
        import ray
        from ray.util import ActorPool

        # Each actor is listed twice, so that its next message is there when it ends one.
        pool, waiting, reading = ActorPool(self._actors * 2), deque(items), dict[Any, Any]()
        idle = list(self._readers)
        try:
            while waiting or reading:
                while waiting and idle:
                    reader = idle.pop()
                    read = with_backpressure(reader.many, _AHEAD)
                    reading[read.remote(waiting.popleft())] = reader
                [ready], _ = ray.wait(list(reading))
                if (message := next(ready, None)) is None:  # type: ignore[arg-type]
                    idle.append(reading.pop(ready))
                else:
                    if not pool.has_free():
                        yield pool.get_next_unordered()
                    pool.submit(lambda actor, value: actor.one.remote(value), message)
            while pool.has_next():
                yield pool.get_next_unordered()
        finally:
            for abandoned in reading:
                ray.cancel(abandoned)
