"""A study's YAML as scopes of options, each of which knows its line."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import yaml

from pulmo_ray.base import storage
from pulmo_ray.base.errors import InputError, suggest
from pulmo_ray.base.names import is_file_name
from pulmo_ray.config.options import flag
from pulmo_ray.encoders.resolve import is_folder

_PATHS = ("out", "slides", "features", "labels", "masks", "slide_table", "splits", "weights", "exclude", "tiles")
_MAX_BYTES = 2**20


@dataclass
class Scope:
    """A mapping in the file. Its values are text or lists of text, so that 007 and no stay as they were typed."""

    url: str
    line: int
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    inner: dict[str, yaml.Node] = field(default_factory=dict)

    def error(self, problem: str, key: str = "") -> InputError:
        return InputError(f"{self.url}, line {self.lines.get(key, self.line)}: {problem}")

    def require(self, *keys: str) -> None:
        for key in keys:
            if key not in self.values and key not in self.inner:
                raise self.error(f"'{key}' is missing here.")


def read_root(url: str) -> yaml.Node:
    if (file := storage.stat(url)) is None:
        raise InputError(f"{url}: no such file. Check the path.")
    if file.size > _MAX_BYTES:
        raise InputError(f"{url} is over 1 MB, the limit for a study file. Is it one?")
    try:
        root = yaml.compose(storage.read(url), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where, problem = f", line {mark.line + 1}" if mark else "", getattr(error, "problem", None) or error
        raise InputError(f"{url}{where}: not valid YAML: {problem}.") from None
    if root is None:
        raise InputError(f"{url} is empty. A study has cohorts, encoders and tasks.")
    return root


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _items(url: str, node: yaml.Node) -> Iterator[tuple[str, int, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode) or not node.value:
        raise Scope(url, _line(node)).error("write `name: value` pairs here.")
    taken = set()
    for key, value in node.value:
        if (same := (name := _text(url, key)).casefold().replace("-", "_")) in taken:
            raise Scope(url, _line(key)).error(f"'{name}' is there twice.")
        taken.add(same)
        yield name, _line(key), value


def _text(url: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise Scope(url, _line(node)).error("write one value here, or a plain list of them.")
    return node.value


def _value(url: str, node: yaml.Node) -> str | list[str]:
    """Spell a YAML value as a flag's. `{high: [0.1, 0.3]}` is the flag's `high=0.1,0.3`."""

    def texts(node: yaml.Node) -> list[str]:
        return [_text(url, item) for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])]

    if isinstance(node, yaml.MappingNode):
        return [f"{name}={','.join(texts(value))}" for name, _, value in _items(url, node)]
    return texts(node) if isinstance(node, yaml.SequenceNode) else node.value


def read_scope(url: str, node: yaml.Node, keys: Collection[str], nested: Collection[str] = ()) -> Scope:
    """Read one mapping of a study file.

    `keys` are options' names, and `nested` hold further scopes. Paths are taken from the file's folder.
    """
    scope = Scope(url, _line(node))
    plurals = {f"{key}s": key for key in ("encoder", "aggregator") if key in keys}
    for written, line, value in _items(url, node):
        key = written.casefold().replace("-", "_")
        if (key := plurals.get(key, key)) in scope.lines:
            raise Scope(url, line).error(f"'{written}' is there twice.")
        scope.lines[key] = line
        if key not in keys and key not in nested:
            known = [*plurals, *nested, *(name for name in keys if name not in plurals.values())]
            raise scope.error(f"unknown key '{written}'. {suggest(written, known)}", key)
        if value.tag.endswith(":null"):
            continue
        if key in nested:
            scope.inner[key] = value
            continue
        found = _value(url, value)
        if key in _PATHS:
            found = storage.beside(url, _text(url, value))
        elif key == "encoder":
            names = [found] if isinstance(found, str) else found
            found = [
                storage.beside(url, n)
                if is_folder(n) and ("/" in n or storage.list_files(storage.beside(url, n)))
                else n
                for n in names
            ]
        scope.values[key] = found
    return scope


def read_named(url: str, node: yaml.Node, keys: Collection[str]) -> dict[str, Scope]:
    """Cohorts or tasks. Their names become folders."""
    scopes = {}
    for name, line, value in _items(url, node):
        if not is_file_name(name):
            raise Scope(url, line).error(f"'{name}' cannot name a folder.")
        scopes[name] = read_scope(url, value, keys)
        scopes[name].line = line
    return scopes


@contextmanager
def located(*scopes: Scope) -> Iterator[None]:
    """Give an error the line of the key whose flag or value it names, or else that of the first scope."""
    try:
        yield
    except InputError as error:
        text = str(error)

        def is_named(key: str, value: Any) -> bool:
            values = [value] if isinstance(value, str) else value
            return text.startswith(flag(key)) or any(
                f"'{item}'" in text or text.startswith(f"{item}:") for item in values
            )

        named = ((scope, key) for scope in scopes for key, value in scope.values.items() if is_named(key, value))
        scope, key = next(named, (scopes[0], ""))
        raise scope.error(text, key) from None
