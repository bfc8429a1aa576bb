"""Matching tuples against patterns, both given as plain data.

A tuple's fields are plain values, or `OPAQUE` where they are anything else. A pattern's fields are
(kind, operand) pairs; `client.tuples` makes them from what users write.
"""

import re
from collections.abc import Callable
from typing import Any

OPAQUE = ...
ANY, EQUAL, TYPE, REGEX, RANGE = range(5)

Fields = tuple[Any, ...]
Pattern = tuple[tuple[int, Any], ...]


def _in_range(bounds: tuple[int, int, int], value: Any) -> bool:
    whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return whole and int(value) in range(*bounds)  # `in` would compare a float with every member


def _found_in(regex: tuple[Any, int], value: Any) -> bool:
    return type(value) is type(regex[0]) and re.search(regex[0], value, regex[1]) is not None


_TESTS: dict[int, Callable[[Any, Any], bool]] = {
    ANY: lambda _, value: True,
    EQUAL: lambda wanted, value: bool(value == wanted),
    TYPE: lambda names, value: type(value).__name__ in names,
    REGEX: _found_in,
    RANGE: _in_range,
}


def matches(pattern: Pattern, fields: Fields) -> bool:
    return len(pattern) == len(fields) and all(
        _TESTS[kind](operand, value) for (kind, operand), value in zip(pattern, fields, strict=True)
    )
