"""Join a Ray cluster, or start a private one that listens on loopback and sends nothing anywhere."""

import logging
import os
import site
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pulmo_ray.base.cache import cache_home
from pulmo_ray.base.errors import InputError
from pulmo_ray.base.native_output import overheard
from pulmo_ray.base.outcome import say

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Ray's C++ core writes notices straight to stderr, one of them for every actor pool that can restart.
    "RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"),
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Asking whether a GPU can be had would otherwise print an error on every cluster that has none.
    "RAY_SCHEDULER_EVENTS": "0",
}
# Despite its name, 0 keeps Linux on loopback too.
_REACHABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_private = False
_holder: ExitStack | None = None


def is_private() -> bool:
    """Whether the running Ray was started here, and so has one node and our disk."""
    return _private


def is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def is_cluster(address: str | None) -> bool:
    """Whether work goes, or would go, to a Ray that was not started here."""
    return not _private if is_running() else (address or os.environ.get("RAY_ADDRESS")) not in (None, "local")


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
        _REACHABLE: "0",
        "RAY_AUTH_MODE": "token",
        # By default a reader that waits a second for the encoders is ended, and the next imports torch again.
        "RAY_idle_worker_killing_time_threshold_ms": "600000",
    }


def enter_worker() -> None:
    """Give a worker its user's home back, where the keys to buckets are."""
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


def _relay(notice: dict[str, Any], **_: Any) -> None:
    """Ray would print its notices among the results. Retries, and our own question about GPUs, are no news."""
    for line in notice["lines"]:
        if "has been marked dead" in line:
            say("A node was lost. Its work will be done again.")
        elif not any(routine in line for routine in ("retries remaining", "infeasible resource requests")):
            say("Ray: " + line.partition("\n")[0])


@contextmanager
def _started(address: str | None, private_options: dict[str, Any]) -> Iterator[None]:
    global _private
    address = address or os.environ.get("RAY_ADDRESS")
    private = not is_cluster(address)
    if address and "://" in address:
        raise InputError(f"--address {address}: give the head's host:port, or send the command with `ray job submit`.")
    if sys.stderr.isatty():
        say("Starting Ray." if private else f"Joining Ray at {address}.")
    with environment(private_environment() if private else _QUIET), overheard():
        import ray
        from ray._private import ray_constants, worker

        # Ray reads the loopback variable when it is first imported, which the user may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(_REACHABLE, sys.platform == "linux")
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if private:
                ray.init("local", include_dashboard=False, **quiet, **private_options)
            else:
                ray.init(address, **quiet)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"Cannot join or start Ray ({address or 'local'}): {cause}") from error
    _private, printer, worker.print_to_stdstream = private, worker.print_to_stdstream, _relay  # type: ignore[assignment]
    try:
        with environment(_QUIET):
            yield
    finally:
        _private = False
        ray.shutdown()
        worker.print_to_stdstream = printer


@contextmanager
def one_session() -> Iterator[None]:
    """Whatever Ray the first stage in this block starts or joins stays up for the later ones."""
    global _holder
    with ExitStack() as stack:
        outer, _holder = _holder, _holder or stack
        try:
            yield
        finally:
            _holder = outer


@contextmanager
def ray_session(address: str | None = None, **private_options: Any) -> Iterator[None]:
    """Use the Ray that is running in this process, or else the cluster at `address`, or else start one."""
    with ExitStack() as own:
        if not is_running():
            (_holder or own).enter_context(_started(address, private_options))
        yield
