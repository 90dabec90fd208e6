"""Frozen dataclasses whose fields are checked against their types and limits."""

import math
import numbers
import os
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from burgers_rl.base import plugins
from burgers_rl.base.errors import UserError, unknown

TINY = 1e-12  # the lower limit of a setting that must be positive

_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def within[T](default: T, low: float, high: float = math.inf) -> T:
    """A field whose numbers must lie in [low, high]."""
    return field(default=default, metadata={"limits": (low, high)})


def parse_range(value: object, name: str = "range") -> range:
    """A non-empty range from `"A:B"`, `[A, B]` or a `range`."""
    parts: Any = value.split(":") if isinstance(value, str) else value
    if isinstance(value, range) and value.step == 1:
        parts = (value.start, value.stop)
    try:
        start, stop = (int(str(part)) for part in parts)
    except (TypeError, ValueError):
        raise UserError(f"{name} must look like A:B with whole numbers, not {value!r}") from None
    if not 0 <= start < stop:
        raise UserError(f"{name} {start}:{stop} must have 0 <= A < B")
    return range(start, stop)


def plain(value: Any) -> Any:
    """A setting as TOML and JSON hold it."""
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    if isinstance(value, Checked):  # a table, without the keys that are at their defaults
        kind = type(value)
        return {k: v for k, v in value.to_dict().items() if v != getattr(kind, k)}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def _parse_table(name: str, table: Any, kind: "type[Checked]") -> "Checked":
    known = kind.config_keys()
    if not isinstance(table, Mapping):
        raise UserError(f"{name} must be a table with keys from {', '.join(known)}, not {table!r}")
    if strange := [key for key in table if key not in known]:
        raise unknown(f"{name} key", str(strange[0]), known)
    try:
        return kind(**table)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def _coerce(name: str, value: Any, kind: Any) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    many = isinstance(value, Sequence) and not isinstance(value, str | range)
    if kind is Any:
        return value
    if origin in (types.UnionType, Union):  # X | None, or X | tuple[X, ...]
        if value is None and type(None) in args:
            return None
        return _coerce(name, value, args[1] if many and get_origin(args[1]) else args[0])
    if origin is Literal:
        if value not in args:
            raise unknown(name, str(value), args)
        return value
    if origin is tuple:
        return tuple(_coerce(name, item, args[0]) for item in (value if many else [value]))
    if kind is range:
        return parse_range(value, name)
    if isinstance(kind, type) and issubclass(kind, Checked) and not isinstance(value, kind):
        return _parse_table(name, value, kind)
    if kind in (int, float):
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number: Any = value
            if abs(number) < 1e300 and kind(number) == number:
                return kind(number)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is str and callable(value):
        return plugins.name_of(value)
    elif isinstance(value, kind):
        return value
    wanted = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
    raise UserError(f"{name} must be {wanted.get(kind, 'a ' + kind.__name__)}, not {value!r}")


@dataclass(frozen=True)
class Checked:
    """Base of all settings: converts each field to its declared type, or says why it cannot."""

    def __post_init__(self) -> None:
        hints = _hints(type(self))
        for spec in fields(self):
            value = _coerce(spec.name, getattr(self, spec.name), hints[spec.name])
            object.__setattr__(self, spec.name, plugins.mark_given(value))
            if value is None or "limits" not in spec.metadata:
                continue
            low, high = spec.metadata["limits"]
            for number in value if isinstance(value, tuple) else [value]:
                if number < low:
                    floor = "positive" if low == TINY else f"at least {low:,}"
                    raise UserError(f"{spec.name} must be {floor}, not {number}")
                if number > high:
                    raise UserError(f"{spec.name} is {number:,}; the limit is {high:,}")

    @classmethod
    def config_keys(cls) -> list[str]:
        """The config keys that this class owns: its fields, but for those that are settings."""
        kinds = {spec.name: _hints(cls)[spec.name] for spec in fields(cls)}
        return [k for k, v in kinds.items() if not (isinstance(v, type) and issubclass(v, Checked))]

    def to_dict(self) -> dict[str, Any]:
        """Config keys and values; a setting that is None is left out."""
        values = {key: getattr(self, key) for key in self.config_keys()}
        return {key: plain(value) for key, value in values.items() if value is not None}


def pick(values: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The keys on which two configs disagree, as `key (old vs new)`; empty if none do."""
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return ", ".join(f"{key} ({old.get(key)!r} vs {new.get(key)!r})" for key in changed)
