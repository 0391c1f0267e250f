"""Stream Python objects through Ray Data: items -> reader tasks -> an optional actor pool -> the driver."""

import logging
import os
import pickle
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import TRIES, PulmoError
from pulmo_ray.base.log import DebugForwarder, log
from pulmo_ray.pipelines.runtime.compat import blocks_of
from pulmo_ray.pipelines.runtime.nodes import attempts, on_node
from pulmo_ray.pipelines.runtime.resources import Layout
from pulmo_ray.pipelines.runtime.session import enter_worker, is_in_process, is_small_job

MADE_AT_ONCE = 2000


def _pack(message: Any) -> pa.Table:
    """One object as one row, so that Ray Data never splits it. Arrays go beside the pickle, and unpack uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts: list[bytes | memoryview] = [head, *(buffer.raw() for buffer in buffers)]
    # Built by hand, because pa.array never releases a memoryview that it is given.
    offsets = pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int64))
    values = pa.Array.from_buffers(pa.large_binary(), len(parts), [None, offsets, pa.py_buffer(b"".join(parts))])
    return pa.table({"parts": pa.LargeListArray.from_arrays([0, len(parts)], values)})


def _unpack(table: pa.Table) -> Iterator[Any]:
    for row in table["parts"] if len(table) else ():
        head, *buffers = (part.as_buffer() for part in row.values)
        yield pickle.loads(head, buffers=buffers)


def _forward(messages: Callable[[], Iterable[Any]]) -> Iterator[pa.Table]:
    """An exception travels on as a message, and ends the run in the driver. Only a crash fails a Ray task."""
    try:
        for message in messages():
            yield _pack(message)
    except PulmoError as error:
        yield _pack(error)
    except Exception as error:
        yield _pack(RuntimeError("".join(traceback.format_exception(error))))


def _read(table: pa.Table, read: Callable[[Any], Iterable[Any]]) -> Iterator[pa.Table]:
    enter_worker()
    yield from _forward(lambda: (message for item in table["item"] for message in read(pickle.loads(item.as_py()))))


class _Actor:
    def __init__(self, make: Callable[[], Callable[[Any], Any]]) -> None:
        enter_worker()
        self.failure: PulmoError | None = None
        try:
            self.process = make()
        except PulmoError as error:
            self.failure = error

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        def results() -> Iterator[Any]:
            for message in _unpack(table):
                yield self.failure or (message if isinstance(message, BaseException) else self.process(message))

        yield from _forward(results)


@contextmanager
def _quiet_context(queue_bytes: int | None) -> Iterator[None]:
    from ray.data import DataContext, ExecutionResources

    context = DataContext.get_current().copy()
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    context.enable_rich_progress_bars = context.use_ray_tqdm = False
    # Pass each message on at once. Otherwise a reader gathers 128 MB, and one actor gets it all.
    context.target_max_block_size = 1
    # A task that has used up its tries is dropped, and the other slides go on.
    context.max_errored_blocks = -1
    context.max_consecutive_actor_init_deaths = TRIES
    context.execution_no_progress_timeout_s = -1  # A cluster may take long to find a GPU.
    if queue_bytes:
        context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=queue_bytes)
    # Ray Data's warnings, which give the cause of a crashed task, go to our log and not to the console.
    forwarder = DebugForwarder(logging.WARNING)
    logging.getLogger("ray.data").addHandler(forwarder)
    consoles = [handler for handler in logging.getLogger("ray.data").handlers if handler.name == "console"]
    levels = [handler.level for handler in consoles]
    for handler in consoles:
        handler.setLevel(logging.CRITICAL)
    try:
        with DataContext.current(context), warnings.catch_warnings():
            # Ray 2.61 has no other way to bound a task's retries.
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
            yield
    finally:
        logging.getLogger("ray.data").removeHandler(forwarder)
        for handler, level in zip(consoles, levels, strict=True):
            handler.setLevel(level)


def _one_to_a_block(items: Sequence[Any]) -> Any:
    """A block takes a millisecond to make, so those of a long list are made by a task, while the first are read."""
    import ray.data

    rows = [{"item": pickle.dumps(item)} for item in items]
    if len(rows) <= MADE_AT_ONCE:
        return ray.data.from_items(rows, override_num_blocks=len(rows))
    whole = ray.data.from_arrow(pa.Table.from_pylist(rows))
    return whole.map_batches(lambda table: table, batch_size=None, batch_format="pyarrow", **on_node())


def stream_in_process(
    items: Sequence[Any], read: Callable[[Any], Iterable[Any]], make_actor: Callable[[], Callable[[Any], Any]] | None
) -> Iterator[Any]:
    messages = (message for item in items for message in read(item))
    yield from map(make_actor(), messages) if make_actor and items else messages


def _read_to_file(read: Callable[[Any], Iterable[Any]], item: Any, folder: str) -> str:
    """Spool an item's messages, so that memory does not depend on how many there are."""
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        for message in read(item):
            pickle.dump(message, file, protocol=5)
    return file.name


def _messages_in(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        os.unlink(path)
        while file.peek(1):
            yield pickle.load(file)


def _stream_beside(
    items: Sequence[Any], read: Callable[[Any], Iterable[Any]], make_actor: Callable[[], Callable[[Any], Any]] | None
) -> Iterator[Any]:
    """Read a few items in a second process, while this one starts the actor. A decoder's crash then ends only that."""
    from loky import BrokenProcessPool, ProcessPoolExecutor

    process, left, crashes = None, list(items), 0
    while left:
        reader, spool = ProcessPoolExecutor(1), tempfile.TemporaryDirectory(dir=cache_home())
        try:
            readings = [reader.submit(_read_to_file, read, item, spool.name) for item in left]
            process = process or (make_actor() if make_actor else lambda message: message)
            while readings:
                yield from map(process, _messages_in(readings.pop(0).result()))
                left, crashes = left[1:], 0
        except BrokenProcessPool:
            log.debug("The reader crashed.", exc_info=True)
            left, crashes = (left[1:], 0) if crashes + 1 == TRIES else (left, crashes + 1)
        finally:
            reader.shutdown(kill_workers=True)
            spool.cleanup()


def stream(
    unfinished: Callable[[], Sequence[Any]],
    read: Callable[[Any], Iterable[Any]],
    layout: Layout,
    make_actor: Callable[[], Callable[[Any], Any]] | None = None,
    queue_bytes: int | None = None,
) -> Iterator[Any]:
    """Yield the messages of every unfinished item as they come. What is still unfinished has crashed every time."""
    if is_in_process():
        yield from (_stream_beside if is_small_job() else stream_in_process)(unfinished(), read, make_actor)
        return
    import ray.data

    passes = attempts()
    while len(items := unfinished()) > 0 and next(passes, False):
        with _quiet_context(queue_bytes):
            dataset = _one_to_a_block(items).map_batches(
                _read,
                fn_kwargs={"read": read},
                batch_size=None,
                batch_format="pyarrow",
                compute=ray.data.TaskPoolStrategy(size=layout.readers),
                # Resources that differ from the actors' also keep Ray Data from fusing the two stages.
                num_cpus=layout.reader_cpus,
                max_retries=TRIES - 1,
            )
            if make_actor:
                dataset = dataset.map_batches(
                    _Actor,
                    fn_constructor_args=[make_actor],
                    batch_size=None,
                    batch_format="pyarrow",
                    compute=ray.data.ActorPoolStrategy(min_size=layout.encoders or 1, max_size=layout.encoders),
                    num_cpus=layout.cpus,
                    num_gpus=layout.gpus,
                    max_restarts=-1,
                    max_task_retries=TRIES - 1,
                )
            for block in blocks_of(dataset):
                for message in _unpack(block):
                    if isinstance(message, BaseException):
                        raise message
                    yield message
