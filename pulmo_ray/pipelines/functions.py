"""Each verb as a Python function, with the signature and help of its config."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from inspect import Parameter, Signature
from typing import Any

from pulmo_ray.base import storage
from pulmo_ray.base.allocation import usable_cpus
from pulmo_ray.base.errors import InputError, PulmoError
from pulmo_ray.base.locks import BOOKKEEPING
from pulmo_ray.base.log import log, run_log
from pulmo_ray.base.outcome import Outcome
from pulmo_ray.base.plug_ins import trusting_hub
from pulmo_ray.config.options import LogOptions, Options
from pulmo_ray.config.verbs import VERBS, Verb


@contextmanager
def _same_threads() -> Iterator[None]:
    """Give the caller's torch its threads back, which work in this process sets."""
    threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else usable_cpus()
    try:
        yield
    finally:
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(threads)


def _run(verb: Verb, config: Options, verbose: bool) -> Outcome:
    keeps_log = False
    try:
        with (
            run_log(verb.name, verbose) as path,
            trusting_hub(getattr(config, "trust_remote_code", False)),
            _same_threads(),
        ):
            log.debug(f"pulmo {version('pulmo-ray')} {verb.command} {config.model_dump(exclude_defaults=True)}")
            keeps_log = True
            outcome = importlib.import_module(f"pulmo_ray.pipelines.{verb.name}").run(config)
            log.info(repr(outcome))
    except InputError:  # A folder that was refused stays as it is.
        keeps_log = False
        raise
    finally:
        if keeps_log and (out := getattr(config, "out", None)) and not getattr(config, "dry_run", False):
            _copy_log(path, out, verb)
    return replace(outcome, log=path, folder=getattr(config, "out", None) or "")


def _copy_log(path: str, out: str, verb: Verb) -> None:
    """Keep the log with the results, since the node that has the first copy may not last."""
    with suppress(PulmoError, OSError):
        if storage.list_files(storage.join(out, BOOKKEEPING)):
            storage.write(storage.join(out, BOOKKEEPING, f"{verb.name}.log"), storage.read(path))


def _function(verb: Verb) -> Callable[..., Outcome]:
    positional = verb.config.positional

    def call(*args: Any, **options: Any) -> Outcome:
        if len(args) > (1 if positional and positional not in options else 0):
            raise TypeError(f"{verb.name}() takes its options by keyword")
        if positional and args:
            options[positional] = args[0]
        verbose = LogOptions.parse({"verbose": options.pop("verbose", False)}).verbose
        if "pandas" not in sys.modules:  # Then no option is a DataFrame, and a mistake is reported sooner.
            return _run(verb, verb.config.parse(options), verbose)
        from pulmo_ray.base.frames import frames_as_files

        with frames_as_files(options) as with_files:
            return _run(verb, verb.config.parse(with_files), verbose)

    fields = verb.fields
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD if name == positional else Parameter.KEYWORD_ONLY,
            default=Parameter.empty if field.is_required() else field.default,
        )
        for name, field in fields.items()
    ]
    call.__name__ = call.__qualname__ = verb.name
    call.__doc__ = "\n".join([verb.help, "", *(f"{name}: {field.description}" for name, field in fields.items())])
    call.__signature__ = Signature(parameters, return_annotation=Outcome)  # type: ignore[attr-defined]
    return call


FUNCTIONS = {verb.name: _function(verb) for verb in VERBS}
