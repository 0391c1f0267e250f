"""Each verb as a Python function, with the signature and help of its config."""

import importlib
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from pulmo_ray.base.outcome import Outcome
from pulmo_ray.config.verbs import VERBS, Verb


def _function(verb: Verb) -> Callable[..., Outcome]:
    positional = verb.config.positional

    def call(*args: Any, **options: Any) -> Outcome:
        if len(args) > (1 if positional and positional not in options else 0):
            raise TypeError(f"{verb.name}() takes its options by keyword")
        if positional and args:
            options[positional] = args[0]
        config = verb.config.parse(options)
        return importlib.import_module(f"pulmo_ray.pipelines.{verb.name}").run(config)

    fields = verb.config.ordered_fields()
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
