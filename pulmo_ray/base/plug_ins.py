"""Other people's code: encoders and aggregators that are named as `module:name`, or given as objects.

Code is imported only for a name that the user has given. A name that is read from a file is only looked up.
"""

import ast
import hashlib
import importlib
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from pulmo_ray.base.errors import InputError

_NAME = re.compile(r"(?!timm:|hf:)[^\W\d][\w.]*:[^\W\d][\w.]*")
_given: dict[str, Any] = {}
_trusts_hub = ContextVar("trusts_hub", default=False)


def is_plug_in(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def defined_by(value: Any) -> Any:
    """Return the class or function whose code a callable runs."""
    value = value.func if isinstance(value, partial) else value
    return value if inspect.isclass(value) or inspect.isfunction(value) else type(value)


def name_of(value: Any) -> Any:
    """Name an option's value if it is code, and remember it by that name. Other values stay as they are."""
    if not callable(value):
        return value
    named = defined_by(value)
    _given[name := f"{named.__module__}:{named.__name__.strip('<>')}"] = value
    return name


def load(name: str) -> Any:
    """Import what the user has named, also from the working folder."""
    if name not in _given:
        module, _, path = name.partition(":")
        sys.path.append(here := os.getcwd())
        try:
            found = importlib.import_module(module)
            for part in path.split("."):
                found = getattr(found, part)
        except Exception as error:  # Importing runs the module, which may raise anything.
            raise InputError(f"{name} cannot be imported: {type(error).__name__}: {error}.") from error
        finally:
            sys.path.remove(here)
        _given[name] = found
    return _given[name]


def is_given(name: str) -> bool:
    return name in _given


@contextmanager
def trusting_hub(trusts: bool) -> Iterator[None]:
    token = _trusts_hub.set(trusts)
    try:
        yield
    finally:
        _trusts_hub.reset(token)


def require_trust(name: str, repo: str) -> None:
    if not _trusts_hub.get():
        raise InputError(
            f"{name} runs Python code from https://huggingface.co/{repo}. If you trust it, give the command "
            "--trust-remote-code."
        )


def _own_file(module: Any) -> Path | None:
    """Return a module's file, unless it is of Python, of pulmo or of an installed package."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not os.path.isabs(file) or module.__name__.partition(".")[0] == "pulmo_ray":
        return None
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return None if is_installed or Path(file).is_relative_to(Path(os.__file__).parent) else Path(file)


def packed(value: Any, parts: Iterable[Any]) -> bytes:
    """Pickle a plug-in for workers. Modules that lie beside those of its `parts` travel too, if not installed."""
    import cloudpickle

    tops = {sys.modules.get(part.__module__.partition(".")[0]) or sys.modules.get(part.__module__) for part in parts}
    tops |= {sys.modules.get(part.__module__) for part in parts}
    folders = {file.parent for top in tops if (file := _own_file(top))}
    own = {
        module
        for name, module in list(sys.modules.items())
        if (file := _own_file(module)) and name == module.__name__ and any(map(file.is_relative_to, folders))
    }
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # Whatever the plug-in holds may refuse.
        raise InputError(f"The plug-in cannot be sent to workers: {error}.") from error
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _code_of(part: Any) -> Iterator[str]:
    """Yield the code of a function, or of a class's methods, without its comments and layout."""
    for function in vars(part).values() if inspect.isclass(part) else [part]:
        if inspect.isfunction(function):
            text = repr((function.__code__.co_code, function.__code__.co_names))  # Typed at a prompt, it has no source.
            with suppress(OSError, SyntaxError):
                text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
            yield text


def code_digest(parts: Iterable[Any]) -> str:
    """Hash the classes and functions of a plug-in, other than torch's and timm's, so that a change to them shows."""
    every = {base for part in parts for base in getattr(part, "__mro__", [part])}
    own = [part for part in every if part.__module__.partition(".")[0] not in ("torch", "timm", "pulmo_ray", "typing")]
    return hashlib.sha256("\n".join(sorted(text for part in own for text in _code_of(part))).encode()).hexdigest()
