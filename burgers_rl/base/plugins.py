"""The user's own code, named as `module:attribute` or handed over as an object.

`load` is the only importer of such names, and it denies by default. It imports a name that
`mark_given` has marked as the user's own, or that the enclosing `trusting` block covers. Readers
of files pass all that they read through `stored`, whose mark `mark_given` does not override, so
a file's name stays untrusted under any key, and wherever it is passed on.
"""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from burgers_rl.base.errors import UserError

_NOT_THEIRS = ("<", sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]) + os.sep)
_given: dict[str, Any] = {}  # objects handed over in Python, which may not be importable
_trusted: ContextVar[frozenset[str]] = ContextVar("trusted", default=frozenset())


class _Trusted(str):
    """A name that the user has given or trusted."""


class _Handed(_Trusted):
    """The name of an object, which carries the object itself."""

    thing: Any


class _Untrusted(str):
    """A name that a file holds, and that the user has not vouched for."""

    key: str


def is_plugin(name: object) -> bool:
    """Whether `name` has the form `module:attribute`, which `0:100` and `cuda:0` have not."""
    return isinstance(name, str) and re.fullmatch(r"[\w.]+:(?!\d)[\w.<>]+", name) is not None


def _strip_label(text: str) -> str:
    """A target may be written as `LABEL=module:attribute`."""
    return text.rpartition("=")[2]


def _map_names(function: Callable[[str, str], Any], value: Any, key: str = "name") -> Any:
    """Apply `function(name, key)` to each plug-in name in nested dicts, lists and tuples."""
    if type(value) is dict:
        return {k: _map_names(function, item, str(k)) for k, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_names(function, item, key) for item in value)
    is_name = isinstance(value, str) and is_plugin(_strip_label(value))
    return function(value, key) if is_name else value


def find_names(value: Any) -> list[str]:
    """The plug-in names in nested dicts, lists and tuples, with their marks."""
    names: list[str] = []
    _map_names(lambda name, key: names.append(name), value)
    return names


def name_of(thing: Any) -> str:
    """A `module:attribute` name that `load` turns back into `thing`."""
    if isinstance(thing, str):
        return thing
    attribute = getattr(thing, "__qualname__", None) or f"<{type(thing).__qualname__}>"
    if not isinstance(getattr(thing, "__self__", None), ModuleType | type | None):
        attribute = f"<{attribute}>"  # a method of one object among many
    base = f"{thing.__module__}:{attribute}"
    name, count = base, 1
    # Lambdas, closures and instances share a name; a redefined function takes its name over.
    while "<" in name and _given.get(name, thing) != thing:
        count += 1
        name = f"{base}{count}"
    handed = _Handed(name)
    handed.thing = _given[name] = thing
    return handed


@contextmanager
def trusting(trust: Any = (), given: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Vouch for modules, names or objects, and for the code that the keys in `given` name."""
    items = [*trust] if isinstance(trust, Iterable) and not isinstance(trust, str) else [trust]
    for item in items:
        if not (callable(item) or is_plugin(item) or re.fullmatch(r"\w+(\.\w+)*", str(item))):
            raise UserError(f"trust takes the name of a module, such as my_code, not {item!r}")
    items += [*filter(callable, (given or {}).values()), *find_names(dict(given or {}))]
    items = [item for item in items if not isinstance(item, _Untrusted)]  # as in a stored task
    names = {_strip_label(name_of(x)) for x in items if isinstance(x, str) or callable(x)}
    token = _trusted.set(_trusted.get() | names)
    try:
        yield
    finally:
        _trusted.reset(token)


def _is_trusted(name: str) -> bool:
    name = _strip_label(name)
    return not _trusted.get().isdisjoint((name, name.partition(":")[0]))


def is_trusted_plugin(name: object) -> bool:
    """Whether `load` would import `name` outside any `trusting` block."""
    return isinstance(name, _Trusted)


def require_trust(name: str) -> None:
    """Raise unless the user has given `name`, or trusts it now."""
    if not (is_trusted_plugin(name) or _is_trusted(name)):
        key = getattr(name, "key", None)
        raise UserError(
            f"the stored {key or 'name'} is '{name}', and code that a file names is never run "
            f"unasked; if you trust it, add --trust {name.partition(':')[0]}"
            + (f" or --set {key}={name}" if key else "")
        )


def mark_given[T](value: T) -> T:
    """Mark the names in the user's argument as trusted, except a file's that are not trusted."""

    def mark(name: str, key: str) -> str:
        is_denied = isinstance(name, _Untrusted) and not _is_trusted(name)
        return name if is_denied or is_trusted_plugin(name) else _Trusted(name)

    return _map_names(mark, value)


def stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Mark the names in a file's content. `load` will refuse those that are not trusted now."""

    def mark(name: str, key: str) -> str:
        if _is_trusted(name):
            return mark_given(name)
        untrusted = _Untrusted(name)
        untrusted.key = key
        return untrusted

    return _map_names(mark, dict(values))


def vouched(values: Mapping[str, Any]) -> dict[str, str]:
    """The keys that `stored` marked as untrusted and that are trusted now, marked as trusted."""
    marked = {key: name for key, name in values.items() if isinstance(name, _Untrusted)}
    return {key: _Trusted(name) for key, name in marked.items() if _is_trusted(name)}


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report a failure of the user's code as their mistake, with the line that raised it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if not f.filename.startswith(_NOT_THEIRS)]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        raise UserError(f"{what} failed{place}: {type(error).__name__}: {error}") from error


def load(name: str) -> Any:
    """Import `module:attribute`, with the current folder on the path."""
    if isinstance(name, _Handed):
        return name.thing
    if not is_plugin(name):
        raise UserError(f"{name!r} is not of the form module:attribute")
    require_trust(name)
    if name in _given:
        return _given[name]
    module, _, attributes = name.partition(":")
    if "<" in attributes:
        raise UserError(f"{name} cannot be imported; pass the object itself, in Python")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with blaming(f"loading {name}"):
        found: Any = importlib.import_module(module)
        for attribute in attributes.split("."):
            # Trusting a module must not reach all that it imports.
            if isinstance(found := getattr(found, attribute), ModuleType):
                raise UserError(f"{name} leads into the module {found.__name__}; name that one")
    if not callable(found):
        raise UserError(f"{name} is not a function or a class")
    return found
