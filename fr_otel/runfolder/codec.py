"""The model's records to JSON and back, by their type hints. What comes back has had every type checked.

A field that has its default is left out, and an unknown one is ignored. So a field may be added, with a
default, without a new format version; renaming one, or changing a default, needs a migration.
"""

import dataclasses
import marshal
import types
import typing
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from enum import Enum
from functools import cache, lru_cache
from itertools import pairwise, repeat
from operator import attrgetter
from typing import Any, TypeVar

from fr_otel.model.history import Branch, Call
from fr_otel.model.record import Frame, Payload
from fr_otel.runfolder.allowance import Allowance
from fr_otel.text import printable, rank_ranges

T = TypeVar("T")
Convert = Callable[[Any], Any]

_REQUIRED = dataclasses.MISSING
# Sorted lists of numbers that are longer than this, such as a group's members, are stored as ranges.
_LONG = 16
_LIMIT = 1 << 63
# Thousands of records share a few of these.
_REPEATED = (Frame, Payload)
# Most ranks of a job have the same of these, and the leader holds all ranks.
_SHARED = (Payload, tuple[Frame, ...], tuple[Call, ...], tuple[Branch, ...])
_allowance: ContextVar[Allowance] = ContextVar("allowance")


def encode(value: object) -> Any:
    kind: Any = type(value)
    return _encoder(kind)(value)


def decode(kind: type[T], data: Any, allowance: Allowance | None = None) -> T:
    """Raises ValueError where `data` is not a `kind`, or has more ranks in its ranges than are allowed."""
    _allowance.set(allowance or Allowance())
    try:
        decoded: T = _decoder(kind)(data)  # type: ignore[arg-type]
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(printable(str(error), 100)) from None
    return decoded


def _fields(kind: Any) -> list[tuple[str, Any, Any]] | None:
    """Returns each field's name, type and default, for a dataclass or a named tuple."""
    if dataclasses.is_dataclass(kind):
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    elif hasattr(kind, "_fields"):
        defaults = {name: kind._field_defaults.get(name, _REQUIRED) for name in kind._fields}
    else:
        return None
    hints = typing.get_type_hints(kind)
    return [(name, hints[name], default) for name, default in defaults.items()]


def _optional(kind: Any) -> Any:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        (inner,) = (part for part in typing.get_args(kind) if part is not type(None))
        return inner
    return None


@lru_cache(maxsize=256)
def _long_numbers(numbers: tuple[int, ...]) -> Any:
    rising = numbers[0] >= 0 and all(a < b for a, b in pairwise(numbers))
    return rank_ranges(numbers) if rising and numbers[-1] < 1 << 20 else numbers


@cache
def _encoder(kind: Any) -> Convert:
    if inner := _optional(kind):
        convert = _encoder(inner)
        return lambda value: None if value is None else convert(value)
    if kind == tuple[int, ...]:
        number = _encoder(int)
        return lambda value: _long_numbers(value) if len(value) > _LONG else list(map(number, value))
    if typing.get_origin(kind) is tuple:
        parts = [_encoder(part) for part in typing.get_args(kind) if part is not ...]
        if typing.get_args(kind)[-1] is ...:
            return lambda value: list(map(parts[0], value))
        return lambda value: [part(item) for part, item in zip(parts, value, strict=True)]
    kind = str if typing.get_origin(kind) is typing.Literal else kind
    if (fields := _fields(kind)) is None:
        # One number that could not be read back would cost the whole file.
        if kind is float:
            return lambda value: round(value, 9) if -_LIMIT < value < _LIMIT else 0.0
        if kind is int:
            return lambda value: value if -_LIMIT < value < _LIMIT else 0
        return attrgetter("_value_") if issubclass(kind, Enum) else lambda value: value
    table = [(name, _encoder(hint), default) for name, hint, default in fields]
    is_tuple = issubclass(kind, tuple)

    def as_object(value: Any) -> dict[str, Any]:
        items = value if is_tuple else [getattr(value, name) for name, _, _ in table]
        return {
            name: convert(item)
            for (name, convert, default), item in zip(table, items, strict=True)
            if item is not default and item != default
        }

    return lru_cache(maxsize=1024)(as_object) if kind in _REPEATED else as_object


def _checked(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise ValueError(f"found {type(data).__name__} where {kinds[0].__name__} belongs")
    return data


def _integer(data: Any) -> int:
    if type(data) is int and -_LIMIT < data < _LIMIT:
        return data
    _checked(data, int)
    raise ValueError("a number is out of range")


def _float(data: Any) -> float:
    if not -_LIMIT < _checked(data, float, int) < _LIMIT:
        raise ValueError("a number is out of range")
    return float(data)


def _text(data: Any) -> str:
    if type(data) is str and len(data) < 100 and data.isprintable():
        return data
    # Escaping makes it up to ten times as long.
    text = printable(_checked(data, str), 2000)
    _allowance.get().spend(4 * max(0, len(text) - len(data)))
    return text


_PLAIN: dict[type, Convert] = {
    bool: lambda data: _checked(data, bool),
    int: _integer,
    float: _float,
    str: _text,
}


def _column(values: list[Any], kind: Any) -> list[Any]:
    """Decodes each distinct value once, so that equal ones are one object."""
    types_in = set(map(type, values))
    if types_in == {int} and int in (kind, _optional(kind)) and -_LIMIT < min(values) <= max(values) < _LIMIT:
        return values
    # As keys, 1 and True are equal, and lists and objects cannot be hashed.
    plain = types_in in ({str}, {float})
    keys = values if plain else list(map(marshal.dumps, values, repeat(2)))
    convert = _decoder(kind)
    decoded = {key: convert(value) for key, value in dict(zip(keys, values, strict=True)).items()}
    return list(map(decoded.__getitem__, keys))


def _by_columns(kind: Any) -> Convert:
    """Returns a decoder for a list of named tuples, which takes a third of the time for a long one."""
    fields, one = _fields(kind) or [], _decoder(kind)

    def convert(data: Any) -> tuple[Any, ...]:
        if len(_checked(data, list)) <= _LONG or set(map(type, data)) != {dict}:
            return tuple(map(one, data))
        present = set().union(*data)
        columns: list[Iterable[Any]] = []
        for name, hint, default in fields:
            if default is _REQUIRED:
                columns.append(_column(list(map(dict.get, data, repeat(name))), hint))
            elif name in present:
                absent = repeat(_encoder(hint)(default))
                columns.append(_column(list(map(dict.get, data, repeat(name), absent)), hint))
            else:
                columns.append(repeat(default, len(data)))
        return tuple(map(tuple.__new__, repeat(kind), zip(*columns, strict=True)))

    return convert


@cache
def _decoder(kind: Any) -> Convert:
    convert = _new_decoder(kind)
    if kind not in _SHARED:
        return convert
    return lambda data: _allowance.get().shared((kind, marshal.dumps(data, 2)), lambda: convert(data))


def _new_decoder(kind: Any) -> Convert:
    if inner := _optional(kind):
        convert = _decoder(inner)
        return lambda data: None if data is None else convert(data)
    if typing.get_origin(kind) is tuple:
        parts = [_decoder(part) for part in typing.get_args(kind) if part is not ...]
        if typing.get_args(kind)[-1] is not ...:
            return lambda data: tuple(p(item) for p, item in zip(parts, _checked(data, list), strict=True))
        if hasattr(item_kind := typing.get_args(kind)[0], "_fields"):
            return _by_columns(item_kind)
        ranged = kind == tuple[int, ...]
        return lambda data: (
            _allowance.get().ranks(data)
            if ranged and type(data) is str
            else tuple(map(parts[0], _checked(data, list)))
        )
    kind = str if typing.get_origin(kind) is typing.Literal else kind
    if (fields := _fields(kind)) is None:
        return _PLAIN.get(kind) or (lambda data: kind(_checked(data, str)))
    table = {name: _decoder(hint) for name, hint, _ in fields}
    return lambda data: kind(
        **{name: table[name](item) for name, item in _checked(data, dict).items() if name in table}
    )
