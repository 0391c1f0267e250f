"""The `pulmo` command. Its flags come from the configs, and its work from the Python functions."""

import argparse
import io
import sys
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from pulmo_ray.base.errors import InputError, PulmoError, suggest
from pulmo_ray.base.outcome import say
from pulmo_ray.config.options import flag
from pulmo_ray.config.verbs import VERBS, Verb
from pulmo_ray.pipelines.api import FUNCTIONS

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


def _add_option(parser: argparse.ArgumentParser, name: str, field: FieldInfo, positional: bool) -> None:
    shown = not field.is_required() and field.default not in (None, False, [])
    default = ", ".join(field.default) if isinstance(field.default, list) else field.default
    text = f"{field.description} Default: {default}." if shown else str(field.description)
    how: dict[str, Any] = {"help": text.replace("%", "%%")}
    origin = get_origin(field.annotation)
    if positional:
        parser.add_argument(name, metavar=name.upper(), nargs="+" if origin is list else None, **how)
        return
    if field.annotation is bool:
        how["action"] = "store_true"
    elif origin is list:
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
        for name, field in verb.config.ordered_fields().items():
            _add_option(command, name, field, name == verb.config.positional)
    return parser


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A finished run must not fail on a name that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parsed, unknown = _parser().parse_known_args((sys.argv[1:] if argv is None else argv) or ["--help"])
        options = vars(parsed)
        verb: Verb = options.pop("verb")
        if unknown and unknown[0].startswith("-"):
            hint = suggest(unknown[0], [*map(flag, verb.config.model_fields), "--help"])
            raise InputError(f"Unknown option '{unknown[0]}'. {hint}")
        if unknown:
            raise InputError(f"Unexpected argument '{unknown[0]}'. See `pulmo {verb.command} --help`.")
        outcome = FUNCTIONS[verb.name](**options)
    except PulmoError as error:
        say(f"pulmo: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        say("pulmo: interrupted. Finished work is kept; run again to resume.")
        return 130
    print(outcome.summary, flush=True)
    for failure in outcome.failures[:_LISTED_FAILURES]:
        say(f"failed: {failure}")
    if len(outcome.failures) > _LISTED_FAILURES:
        say(f"and {len(outcome.failures) - _LISTED_FAILURES} more failures")
    return 1 if outcome.failures else 0
