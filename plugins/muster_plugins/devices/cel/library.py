"""Kubernetes' functions for quantities and semantic versions.

The runtime has no opaque types, so either value is a map of one entry in a canonical form.
Such maps are equal when their values are, and are neither text nor numbers.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from cel_expr_python import cel

from muster.model.errors import InputError, quoted
from muster.model.resources import parse_milli

Value: TypeAlias = dict[str, str]

_LARGEST_MILLI = 10**50  # The cost of an expression assumes that quantities are short.
_NUMBER = r"(0|[1-9][0-9]{0,18})"
_IDENTIFIER = r"(?:0|[1-9][0-9]{0,18}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-({_IDENTIFIER}(?:\.{_IDENTIFIER})*))?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)


def quantity_of(milli: int) -> Value:
    return {"@quantity": str(milli)}


def version_of(text: str) -> Value:
    return {"@semver": text.partition("+")[0]}


def _quantity(text: str) -> Value:
    milli = parse_milli(text.removeprefix("-"))
    if text != text.strip() or milli > _LARGEST_MILLI:
        raise InputError(f"{quoted(text)} is not a quantity")
    return quantity_of(-milli if text.startswith("-") else milli)


def _milli(value: Value | int) -> int:
    if isinstance(value, int):
        return value * 1000
    if "@quantity" not in value:
        raise InputError("expected a quantity")
    return int(value["@quantity"])


def _is_integer(value: Value) -> bool:
    return _milli(value) % 1000 == 0 and abs(_milli(value)) < 1000 * 2**63


def _as_integer(value: Value) -> int:
    if not _is_integer(value):
        raise InputError("the quantity is not an integer")
    return _milli(value) // 1000


def _semver(text: str, normalize: bool = False) -> Value:
    if normalize:
        parts = text.removeprefix("v").split(".", 2)
        parts = [re.sub(r"^0+(?=[0-9])", "", part) for part in parts]
        text = ".".join([*parts, "0", "0"][:3])
    _precedence({"@semver": text})
    return version_of(text)


def _precedence(value: Value) -> tuple[Any, ...]:
    if "@semver" not in value:
        raise InputError("expected a version")
    if (match := _SEMVER.fullmatch(value["@semver"])) is None:
        raise InputError(f"{quoted(value['@semver'])} is not a version such as 8.0.0")
    *numbers, prerelease = match.groups("")
    parts = [(0, int(each)) if each.isdigit() else (1, each) for each in prerelease.split(".")]
    return (*map(int, numbers), not prerelease, parts)


def _compare(left: Value, right: Value) -> int:
    key: Callable[[Value], Any] = _precedence if "@semver" in left else _milli
    first, second = key(left), key(right)
    return int(first > second) - int(first < second)


def _accepts(parse: Callable[..., Value]) -> Callable[..., bool]:
    def accepts(*arguments: object) -> bool:
        try:
            parse(*arguments)
        except InputError:
            return False
        return True

    return accepts


_MAP, _TEXT, _BOOL, _INT = cel.Type.MAP, cel.Type.STRING, cel.Type.BOOL, cel.Type.INT
# Each function, with its lists of parameters. It is a method if the first of those is a map.
FUNCTIONS: dict[str, tuple[Callable[..., object], list[list[cel.Type]]]] = {
    "quantity": (_quantity, [[_TEXT]]),
    "isQuantity": (_accepts(_quantity), [[_TEXT]]),
    "sign": (lambda value: _compare(value, quantity_of(0)), [[_MAP]]),
    "isInteger": (_is_integer, [[_MAP]]),
    "asInteger": (_as_integer, [[_MAP]]),
    "asApproximateFloat": (lambda value: _milli(value) / 1000, [[_MAP]]),
    "add": (lambda a, b: quantity_of(_milli(a) + _milli(b)), [[_MAP, _MAP], [_MAP, _INT]]),
    "sub": (lambda a, b: quantity_of(_milli(a) - _milli(b)), [[_MAP, _MAP], [_MAP, _INT]]),
    "semver": (_semver, [[_TEXT], [_TEXT, _BOOL]]),
    "isSemver": (_accepts(_semver), [[_TEXT], [_TEXT, _BOOL]]),
    "major": (lambda value: _precedence(value)[0], [[_MAP]]),
    "minor": (lambda value: _precedence(value)[1], [[_MAP]]),
    "patch": (lambda value: _precedence(value)[2], [[_MAP]]),
    "compareTo": (_compare, [[_MAP, _MAP]]),
    "isGreaterThan": (lambda a, b: _compare(a, b) > 0, [[_MAP, _MAP]]),
    "isLessThan": (lambda a, b: _compare(a, b) < 0, [[_MAP, _MAP]]),
}


def declarations() -> list[cel.FunctionDecl]:
    return [
        cel.FunctionDecl(
            name,
            [
                cel.Overload(f"{name}_{n}", cel.Type.DYN, types, types[0] is _MAP, function)
                for n, types in enumerate(signatures)
            ],
        )
        for name, (function, signatures) in FUNCTIONS.items()
    ]
