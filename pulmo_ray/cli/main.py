"""The `pulmo` command. Its flags come from the configs, and its work from the Python functions."""

import argparse
import gc
import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from pulmo_ray.base.buckets import stop_waiting
from pulmo_ray.base.errors import InputError, PulmoError, suggest
from pulmo_ray.base.outcome import Outcome, say
from pulmo_ray.config.options import Options, flag
from pulmo_ray.config.verbs import VERBS, Verb
from pulmo_ray.pipelines.functions import FUNCTIONS

_LISTED_FAILURES = 20


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _Once(argparse.Action):
    """Store an option's value. argparse's own action would let a second value replace the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if (earlier := getattr(namespace, self.dest, value)) != value:
            raise InputError(
                f"{option} is given twice ({earlier}, {value}), and takes one value. Run the command once for each."
            )
        setattr(namespace, self.dest, value)


def _add_option(parser: argparse.ArgumentParser, name: str, field: FieldInfo, config: type[Options]) -> None:
    shown = not field.is_required() and field.default not in (None, False, [])
    default = ", ".join(field.default) if isinstance(field.default, list) else field.default
    text = f"{field.description} Default: {default}." if shown else str(field.description)
    how: dict[str, Any] = {"help": text.replace("%", "%%")}
    origin = get_origin(field.annotation)
    if name == config.positional:
        parser.add_argument(name, metavar=name.upper(), nargs="+" if origin is list else None, **how)
        return
    if field.annotation is bool:
        how["action"] = "store_true"
    elif origin is list or name in config.repeatable:
        how["action"] = "append"
    else:
        how["action"] = _Once
    if origin is Literal:
        how["metavar"] = "|".join(get_args(field.annotation))
    parser.add_argument(flag(name), default=argparse.SUPPRESS, **how)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pulmo",
        description="From whole-slide images and a clinical spreadsheet to a validated model. "
        "Research software, not a medical device.",
    )
    parser.add_argument("--version", action="version", version=f"pulmo {version('pulmo-ray')}")
    groups = {"": parser.add_subparsers(metavar="COMMAND", required=True)}
    for verb in VERBS:
        group, _, word = verb.command.rpartition(" ")
        if group not in groups:
            words = [v.command.split()[1] for v in VERBS if v.command.startswith(f"{group} ")]
            holder = groups[""].add_parser(group, help=f"See `pulmo {group} {'|'.join(words)} --help`.")
            groups[group] = holder.add_subparsers(metavar="COMMAND", required=True)
        command = groups[group].add_parser(word, help=verb.help, description=verb.help, allow_abbrev=False)
        command.set_defaults(verb=verb)
        for name, field in verb.fields.items():
            _add_option(command, name, field, verb.config)
    return parser


class _Stopped(KeyboardInterrupt):
    """Ctrl-C; or SIGTERM, which is how SLURM and Kubernetes stop a job."""

    def __init__(self, number: int = signal.SIGINT) -> None:
        self.number = number


def _stop(number: int, frame: object) -> NoReturn:
    stop_waiting()
    raise _Stopped(number)


@contextmanager
def _stoppable() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [
        number for number in (signal.SIGINT, signal.SIGTERM) if is_main and signal.getsignal(number) != signal.SIG_IGN
    ]
    before = {number: signal.signal(number, _stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _run(argv: list[str]) -> Outcome:
    parsed, unknown = _parser().parse_known_args(argv or ["--help"])
    options = vars(parsed)
    verb: Verb = options.pop("verb")
    if unknown and unknown[0].startswith("-"):
        hint = suggest(unknown[0], [*map(flag, verb.fields), "--help"])
        raise InputError(f"Unknown option '{unknown[0]}'. {hint}")
    if unknown:
        raise InputError(f"Unexpected argument '{unknown[0]}'. See `pulmo {verb.command} --help`.")
    with _stoppable():
        return FUNCTIONS[verb.name](**options)


def command() -> int:
    """Run as a process of its own. Collecting garbage less often, and not at exit, saves a second of imports."""
    gc.set_threshold(200_000)
    try:
        return main()
    finally:
        gc.freeze()


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A finished run must not fail on a name that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        outcome = _run(sys.argv[1:] if argv is None else argv)
    except InputError as error:
        say(f"pulmo: {error}")
        return error.exit_status
    except KeyboardInterrupt as error:
        say("pulmo: interrupted. Finished work is kept; run again to resume.")
        return 128 + getattr(error, "number", signal.SIGINT)
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]
        text = error if isinstance(error, PulmoError) else f"unexpected {type(error).__name__}: {cause}"
        say(f"pulmo: {text}", *getattr(error, "__notes__", ()))
        return 1
    print(outcome.summary, flush=True)
    for failure in outcome.failures[:_LISTED_FAILURES]:
        say(f"failed: {failure}")
    if len(outcome.failures) > _LISTED_FAILURES:
        say(f"and {len(outcome.failures) - _LISTED_FAILURES} more failures")
    if outcome.failures:
        say(f"Log: {outcome.log}")
    return 1 if outcome.failures else 0
