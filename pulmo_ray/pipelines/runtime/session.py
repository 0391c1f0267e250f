"""Join a Ray cluster, or start a private one that listens on loopback and sends nothing anywhere."""

import logging
import os
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from pulmo_ray.base.allocation import memory_limit, usable_cpus
from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.log import log, log_as_worker, log_worker_line
from pulmo_ray.base.native_output import capture_native_output
from pulmo_ray.base.outcome import say
from pulmo_ray.pipelines.runtime.compat import REACHABLE, printing_through, reread_loopback_setting

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Ray's C++ core writes notices straight to stderr, one of them for every actor pool that can restart.
    "RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"),
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Asking whether a GPU can be had would otherwise print an error on every cluster that has none.
    "RAY_SCHEDULER_EVENTS": "0",
}
# With this variable set to 1, no Ray is started, and all work is done in this process. It is for tests and debuggers.
# With 0, even small jobs go to Ray.
IN_PROCESS = "PULMO_IN_PROCESS"
_LEAST_FREE_BYTES, _LEAST_STORE_BYTES, _STORE_SHARE = 50e6, 80 * 2**20, 0.3
_ROUTINE_NOTICES = ("retries remaining", "infeasible resource requests", "Set ray log level")
_private = _is_small = False
_holder: ExitStack | None = None


def is_in_process() -> bool:
    return _is_small or os.environ.get(IN_PROCESS) == "1"


def is_small_job() -> bool:
    return _is_small


def is_private() -> bool:
    """Whether the work is done on this machine alone, with our disk."""
    return _private or is_in_process()


def is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def is_cluster(address: str | None) -> bool:
    """Whether work goes, or would go, to a Ray that was not started here."""
    if is_in_process() or is_running():
        return not is_private()
    return (address or os.environ.get("RAY_ADDRESS")) not in (None, "local")


def private_environment() -> dict[str, str]:
    """The variables under which to start Ray on this machine.

    Ray's head asks three clouds' metadata addresses who it is, whatever the usage settings say, unless it finds
    ~/ray_bootstrap_config.yaml. So it gets a home of its own with that file, and its token, in it; and what
    workers need from the real home is named outright.
    """
    home = cache_home() / "ray"
    home.mkdir(mode=0o700, exist_ok=True)
    if not (config := home / "ray_bootstrap_config.yaml").exists():
        config.write_text("{}\n")
    from_real_home = {
        "XDG_CACHE_HOME": "~/.cache",
        "AWS_CONFIG_FILE": "~/.aws/config",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return {
        **{name: os.environ.get(name) or os.path.expanduser(path) for name, path in from_real_home.items()},
        **_QUIET,
        "HOME": str(home),
        "PULMO_USER_HOME": str(Path.home()),
        "PULMO_CACHE": str(cache_home()),
        REACHABLE: "0",
        "RAY_AUTH_MODE": "token",
        # By default a reader that waits a second for the encoders is ended, and the next imports torch again.
        "RAY_idle_worker_killing_time_threshold_ms": "600000",
    }


def ray_limits() -> dict[str, Any]:
    """Return what a Ray on this machine may use, as arguments of `ray.init`. By itself it would count everything."""
    limits = {"num_cpus": usable_cpus()}
    if (memory := memory_limit()) < psutil.virtual_memory().total:
        shared = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else memory
        store = max(int(min(_STORE_SHARE * memory, 0.9 * shared)), _LEAST_STORE_BYTES)
        limits |= {"object_store_memory": store, "_memory": memory - store}
    return limits


def enter_worker() -> None:
    """Give a worker its user's home back, where the keys to buckets are, and send its log to the driver."""
    log_as_worker()
    if home := os.environ.get("PULMO_USER_HOME"):
        os.environ["HOME"] = home


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _relay(lines: list[str], is_from_worker: bool) -> None:
    """Log Ray's notices, and say those that are news.

    Ray would print its notices among the results. Retries, and our own question about GPUs, are no news.
    """
    for line in lines:
        if is_from_worker:
            log_worker_line(line)
            continue
        log.debug(f"Ray: {line}")
        if "has been marked dead" in line:
            say("A node was lost. Its work will be done again.")
        elif "Traceback" not in line and not any(routine in line for routine in _ROUTINE_NOTICES):
            say("Ray: " + line.partition("\n")[0])


def _require_room_for_ray() -> None:
    """Refuse a temporary folder that Ray cannot use. Ray itself would end in a traceback, or wait for ever."""
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    remedy = "Set RAY_TMPDIR to a short path that can be written."
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            free = shutil.disk_usage(folder).free
    except OSError as error:
        raise InputError(f"Ray cannot keep its files in {folder}: {error.strerror}. {remedy}") from error
    if free < _LEAST_FREE_BYTES:
        raise InputError(f"Ray cannot keep its files in {folder}: the disk is full. {remedy}")


def _init(address: str | None, private: bool, private_options: dict[str, Any]) -> None:
    import ray

    reread_loopback_setting()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if private:
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **ray_limits() | private_options)
        else:
            ray.init(address, logging_level=logging.ERROR)
    except (OSError, ray.exceptions.AuthenticationError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot join or start Ray ({address or 'local'}): {cause}") from error
    if threading.current_thread() is threading.main_thread():  # Ray's own handler prints a native stack dump.
        signal.signal(signal.SIGTERM, on_sigterm)


@contextmanager
def _started(address: str | None, private_options: dict[str, Any]) -> Iterator[None]:
    global _private
    address = address or os.environ.get("RAY_ADDRESS")
    private = not is_cluster(address)
    if address and "://" in address:
        raise InputError(f"--address {address}: give the head's host:port, or send the command with `ray job submit`.")
    if private:
        _require_room_for_ray()
    if sys.stderr.isatty():
        say("Starting Ray." if private else f"Joining Ray at {address}.")
    with ExitStack() as stack:
        with environment(private_environment() if private else _QUIET), capture_native_output() as output:
            import ray

            stack.enter_context(printing_through(_relay))
            stack.callback(ray.shutdown)
            _init(address, private, private_options)
        log.debug(f"Ray has started. {output.decode(errors='replace')}")
        _private = private
        try:
            with environment(_QUIET):
                yield
        finally:
            _private = False


def _fetch(reference: Any) -> Any:
    import ray

    return ray.get(reference)


def put_shared(value: Any) -> Callable[[], Any]:
    """Put a large value where workers can fetch it, and return the function by which they do."""
    if is_in_process():
        return lambda: value
    import ray

    return partial(_fetch, ray.put(value))


@contextmanager
def one_session() -> Iterator[None]:
    """Keep the Ray that the first stage in this block starts or joins, for the later ones."""
    global _holder
    with ExitStack() as stack:
        outer, _holder = _holder, _holder or stack
        try:
            yield
        finally:
            _holder = outer


@contextmanager
def _small_job() -> Iterator[None]:
    global _is_small
    _is_small = True
    try:
        yield
    finally:
        _is_small = False


@contextmanager
def ray_session(address: str | None = None, is_small: bool = False, **private_options: Any) -> Iterator[None]:
    """Use the Ray that is running in this process, or else the cluster at `address`, or else start one.

    Work that `is_small` does not repay starting one, and is done in this process.
    """
    with ExitStack() as own:
        if is_running() or is_in_process():
            pass
        elif is_small and not (address or os.environ.get("RAY_ADDRESS") or os.environ.get(IN_PROCESS)):
            own.enter_context(_small_job())
        else:
            (_holder or own).enter_context(_started(address, private_options))
        yield
