"""What an expression can read of a device, and the most that one evaluation can cost.

The runtime cannot be interrupted, so both are worked out from the syntax tree beforehand.
A step is about the work of one operator, or of 50 characters.
"""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, NamedTuple

import re2

from muster.model import limits
from muster.model.errors import InputError, quoted
from muster_plugins.devices.cel.library import FUNCTIONS
from muster_plugins.devices.cel.syntax import Expr

_CHARACTERS_PER_STEP = 50
_PYTHON_CALL = 50
_PATTERN_BYTES = 2**17

_INDEXES = {"_[_]", "_[?_]", "_?._"}
_SEARCHES = {"contains", "indexOf", "lastIndexOf", "matches", "replace", "split"}
_GIVE_SCALARS = {
    *("_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "_&&_", "_||_", "!_", "@in"),
    *("_-_", "_*_", "_/_", "_%_", "-_", "@not_strictly_false", "hasValue", "optional.none"),
    *("size", "int", "uint", "double", "bool", "type", "duration", "timestamp", "charAt"),
    *("contains", "startsWith", "endsWith", "matches", "indexOf", "lastIndexOf"),
}
_GIVE_AN_ARGUMENT = {  # Or something that is no larger.
    *("_?_:_", "dyn", "bytes", "lowerAscii", "upperAscii", "trim", "substring", "reverse"),
    *("or", "orValue", "value", "optional.of", "optional.ofNonZeroValue"),
}
_TYPES = {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"}


class Bound(NamedTuple):
    """The most that a value can be."""

    length: int = 1
    element: "Bound | None" = None  # Of a list, or of a map's keys and values.
    path: tuple[str, ...] | None = None  # If it is this part of `device`.

    @property
    def size(self) -> int:
        return self.length * (1 + self.element.size if self.element else 1)


_SCALAR = Bound()
_TEXT = Bound(64)  # The API's limits on a name or a value, and on the entries of one device.
_DOMAIN = Bound(32, _TEXT)
_DOMAINS = Bound(32, _DOMAIN)
_DEVICE = Bound(4, _DOMAINS, ())


def _largest(bounds: Iterable[Bound | None]) -> Bound | None:
    if not (known := [each for each in bounds if each]):
        return None
    return Bound(max(each.length for each in known), _largest(each.element for each in known))


class Analysis:
    """Also rewrites the tree so that an unknown domain is an empty map, as in Kubernetes."""

    def __init__(self, root: Any) -> None:
        self.reads: set[tuple[str, ...]] = set()
        self.cost = 0
        self._new_ids = count(10**6)
        self._value(root, {"device": _DEVICE})

    def _spend(self, steps: int) -> None:
        self.cost += steps
        limits.SELECTOR_COST.check(self.cost)

    def _value(self, node: Any, scope: Mapping[str, Bound]) -> Bound:
        """The bound of a node that is used as a whole."""
        return self._read(self._visit(node, scope))

    def _read(self, bound: Bound) -> Bound:
        if bound.path is not None:
            self.reads.add(bound.path)
        return Bound(bound.length, bound.element)

    def _visit(self, node: Any, scope: Mapping[str, Bound]) -> Bound:
        self._spend(1)
        if node.HasField("ident"):
            if (name := node.ident.name) not in scope and name not in _TYPES:
                raise InputError(f"there is no variable {quoted(name)}")
            return scope.get(name, _SCALAR)
        if node.HasField("select"):
            select = node.select
            operand = self._visit(select.operand, scope)
            part = self._part(operand, select.field)
            if select.test_only:
                self._read(part)
                return _SCALAR
            if _is_domains(operand):
                key = Expr(id=next(self._new_ids), constant={"text": select.field})
                self._default_to_empty(node, select.operand, key)
            return part
        if node.HasField("call"):
            return self._call(node, scope)
        if node.HasField("loop"):
            return self._loop(node.loop, scope)
        if node.map.message_name:
            raise InputError(f"there is no type {quoted(node.map.message_name)}")
        if node.HasField("constant"):
            return Bound(max(len(node.constant.text.encode()), len(node.constant.bytes), 1))
        parts = [*node.list.elements, *(p for e in node.map.entries for p in (e.key, e.value))]
        return Bound(len(parts), _largest([self._value(each, scope) for each in parts]))

    def _part(self, whole: Bound, key: str | None) -> Bound:
        if whole.path is None or key is None or len(whole.path) == 3:
            return self._read(whole).element or _TEXT
        path = (*whole.path, key)
        if path[0] not in ("attributes", "capacity"):
            return _TEXT._replace(path=path)
        return (_DOMAINS, _DOMAIN, _TEXT)[len(path) - 1]._replace(path=path)

    def _default_to_empty(self, node: Any, domains: Any, key: Any) -> None:
        ids = self._new_ids
        lookup = Expr(id=next(ids), call={"function": "_[?_]", "args": [domains, key]})
        empty = Expr(id=next(ids))
        empty.map.SetInParent()
        call = {"function": "orValue", "target": lookup, "args": [empty]}
        node.CopyFrom(Expr(id=node.id, call=call))

    def _call(self, node: Any, scope: Mapping[str, Bound]) -> Bound:
        call = node.call
        name, nodes = call.function, list(call.args)
        if (prefix := call.target.ident.name) and prefix not in scope:
            name = f"{prefix}.{name}"
        elif call.HasField("target"):
            nodes.insert(0, call.target)
        if name in _INDEXES:
            whole = self._visit(nodes[0], scope)
            self._value(nodes[1], scope)
            part = self._part(whole, _literal(nodes[1]))
            if name != "_[_]":
                return self._read(part) if _is_domains(part) else part
            if _is_domains(whole):
                self._default_to_empty(node, *nodes)
            return part
        if name == "@in":
            self._value(nodes[0], scope)
            whole = self._visit(nodes[1], scope)
            self._read(self._part(whole, _literal(nodes[0])))
            self._spend(0 if whole.path else whole.size // _CHARACTERS_PER_STEP)
            return _SCALAR
        arguments = [self._value(each, scope) for each in nodes]
        first, second, third = [*arguments, _SCALAR, _SCALAR, _SCALAR][:3]
        result = _result(name, arguments, first, second, third)
        work = result.size + (0 if name == "size" else sum(each.size for each in arguments))
        work += first.size * second.size if name in _SEARCHES else 0
        self._spend(work // _CHARACTERS_PER_STEP)
        if name in FUNCTIONS:
            self._spend(_PYTHON_CALL + work // 10)
        if name == "matches" and nodes:
            program = _program_size(_literal(nodes[-1]))
            self._spend(program * (5 + first.size // _CHARACTERS_PER_STEP))
        return result

    def _loop(self, loop: Any, scope: Mapping[str, Bound]) -> Bound:
        """All macros are loops. `cel.bind` is one over nothing, whose accumulator is the name."""
        over = self._visit(loop.range, scope)
        accumulated = self._visit(loop.start, scope)
        item = self._read(over).element or _TEXT
        inner = {**scope, loop.variable: _TEXT if over.path else item}
        inner[loop.accumulator] = accumulated
        if over.length:
            before = self.cost
            self._value(loop.condition, inner)
            step = self._value(loop.step, inner)
            self._spend((self.cost - before) * (over.length - 1))
            accumulated = Bound(step.length * over.length, step.element) if step.element else step
        return self._visit(loop.result, {**scope, loop.accumulator: accumulated})


def _result(name: str, arguments: list[Bound], first: Bound, second: Bound, third: Bound) -> Bound:
    if name in _GIVE_SCALARS:
        return _SCALAR
    if name in _GIVE_AN_ARGUMENT:
        return _largest(arguments) or _SCALAR
    if name in FUNCTIONS or name == "string":
        text = Bound(max(first.size, _TEXT.length))
        return Bound(1, text) if name == "semver" else text
    match name:
        case "_+_":
            return Bound(first.length + second.length, _largest([first.element, second.element]))
        case "replace":
            return Bound((first.size + 1) * (third.size + 1))
        case "split":
            return Bound(first.size + 1, Bound(first.size))
        case "join":
            return Bound(first.size + first.length * second.size)
        case "strings.quote":
            return Bound(2 * first.size + 2)
        case "format":  # A number may be written with a thousand digits.
            return Bound(first.size + 32 * second.size + 1400 * second.length)
    raise InputError(f"Muster does not support the function {quoted(name)}")


def _is_domains(bound: Bound) -> bool:
    return bound.path in (("attributes",), ("capacity",))


def _literal(node: Any) -> str | None:
    return node.constant.text if node.constant.HasField("text") else None


def _program_size(pattern: str | None) -> int:
    if pattern is None:
        raise InputError("Muster supports matches only with a pattern that is written out")
    options = re2.Options()
    options.max_mem, options.log_errors = _PATTERN_BYTES, False
    try:
        return int(re2.compile(pattern, options).programsize)
    except re2.error as error:
        raise InputError(f"{quoted(pattern)} is too large, or no regular expression") from error
