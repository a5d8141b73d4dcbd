"""Reads YAML into a struct whose fields are annotated with their readers.

Values are taken as the text that was typed. YAML's own types would turn `10:00` into 600, `off`
into false and `010` into 8, and would let a repeated key replace the first in silence.
"""

import difflib
import typing
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from dsw_agent.errors import UsageError

_MAX_BYTES = 1024 * 1024
_MAX_DEPTH = 8
_MAX_EVENTS = 1000  # a config with every key has about 50
_MAX_CHARACTERS = 4096  # of a key or value: the longest path
_NOTHING = ("", "~", "null", "none", "off")

Section = TypeVar("Section", bound=msgspec.Struct)


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MiB, so it is not a config file.")
    return data


def parse(path: Path, data: bytes, kind: type[Section]) -> Section:
    try:
        _check_size(path, data)
        root = yaml.compose(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Use spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "\xa0".encode() in data:  # text copied from a web page
            hint = " The file holds no-break spaces: retype them as plain ones."
        problem = _short(str(error.problem))
        raise UsageError(f"{path}, line {line}: not valid YAML: {problem}.{hint}") from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"{path} is not YAML saved as UTF-8: {cause}.") from None
    return _section(path, root, kind, "", list(keys(kind)))


def _check_size(path: Path, data: bytes) -> None:
    """Before the tree is built, which takes a level of the stack for each level of the file."""
    depth = 0
    for count, event in enumerate(yaml.parse(data, yaml.BaseLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise _wrong(path, event, f"it is nested over {_MAX_DEPTH} deep, and a config has 2")
        if count > _MAX_EVENTS:
            raise _wrong(path, event, "it has too many entries to be a config file")
        if isinstance(event, yaml.ScalarEvent) and len(event.value) > _MAX_CHARACTERS:
            raise _wrong(path, event, f"a key or value has over {_MAX_CHARACTERS} characters")


def _section(
    path: Path, node: yaml.Node | None, kind: type[Section], prefix: str, known: list[str]
) -> Section:
    if node is None or _is_nothing(node, ("", "~", "null")):
        return kind()
    hints = _hints(kind)
    if not isinstance(node, yaml.MappingNode):
        found = repr(node.value[:60]) if isinstance(node, yaml.ScalarNode) else "a list"
        what = prefix.rstrip(".") or "the file"
        raise _wrong(path, node, f"{what} holds {found}: give `key: value` for {', '.join(hints)}")
    values: dict[str, Any] = {}
    for key_node, value_node in node.value:
        if not isinstance(key_node, yaml.ScalarNode):  # aliases can make its text gigabytes long
            raise _wrong(path, key_node, "a key must be a name, not a list or more keys")
        key = key_node.value
        name = prefix + key
        if key not in hints:
            raise _wrong(
                path, key_node, f"unknown key {name!r}. The nearest is {_nearest(name, known)}"
            )
        if key in values:
            raise _wrong(path, key_node, f"{name} is given twice: keep one")
        if _is_section(hints[key]):
            values[key] = _section(path, value_node, hints[key], f"{name}.", known)
        else:
            values[key] = _value(path, value_node, hints[key], name)
    return kind(**values)


def _value(path: Path, node: yaml.Node, hint: Any, name: str) -> object:
    kind, reader = typing.get_args(hint)
    if not isinstance(node, yaml.ScalarNode):
        raise _wrong(path, node, f"{name} takes one value, not a list or more keys")
    if _is_nothing(node, _NOTHING) and type(None) in typing.get_args(kind):
        return None
    if _is_nothing(node, ("", "~", "null")):
        raise _wrong(path, node, f"{name} has no value: give one, or leave the key out")
    if not (text := node.value.strip()).replace("\xa0", " ").isprintable():
        raise _wrong(path, node, f"{name}: {text!r} has an invisible character")
    try:
        value = reader(text)
    except ValueError as error:
        raise _wrong(path, node, f"{name}: {error}") from None
    return path.parent / value if isinstance(value, Path) else value


def _is_nothing(node: yaml.Node, words: tuple[str, ...]) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value.lower() in words


def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def _is_section(hint: object) -> bool:
    return isinstance(hint, type) and issubclass(hint, msgspec.Struct)


def keys(kind: type, prefix: str = "") -> typing.Iterator[str]:
    for key, hint in _hints(kind).items():
        yield prefix + key
        if _is_section(hint):
            yield from keys(hint, f"{prefix}{key}.")


def _nearest(name: str, known: list[str]) -> str:
    """The last part counts most, since a key is often right but in the wrong section."""

    def likeness(candidate: str) -> tuple[float, float]:
        last = difflib.SequenceMatcher(None, name.split(".")[-1].lower(), candidate.split(".")[-1])
        return last.ratio(), difflib.SequenceMatcher(None, name, candidate).ratio()

    section, _, key = max(known, key=likeness).rpartition(".")
    return f"`{key}` under `{section}:`" if section else f"`{key}`"


def _wrong(path: Path, place: yaml.Node | yaml.Event, problem: str) -> UsageError:
    line = place.start_mark.line + 1 if place.start_mark else 1
    return UsageError(f"{path}, line {line}: {_short(problem)}.")


def _short(problem: str) -> str:
    """A long value lies in the middle, between the key and the advice."""
    return problem if len(problem) < 240 else f"{problem[:80]}...{problem[-120:]}"
