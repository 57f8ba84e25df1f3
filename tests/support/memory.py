"""Finds which tables of an object graph still hold a text."""

import gc
from collections import Counter, deque
from types import BuiltinFunctionType, FunctionType, ModuleType

_OURS = "muster.", "muster_plugins."


def holders(root, text, besides=()):
    """By "Class.attribute", how many reachable strings have this text in them.

    A string counts for the first container on the shortest way to it, and not for a value in that.
    The tables in `besides` are not looked into.
    """
    found, seen, todo = Counter(), {id(root)}, deque([(root, "", False)])
    while todo:
        value, table, inside = todo.popleft()
        if table in besides:
            continue
        if isinstance(value, str):
            found[table] += text in value
        inside = inside or (bool(table) and isinstance(value, dict | list | set | deque))
        for attribute, part in _parts(value):
            if id(part) not in seen:
                seen.add(id(part))
                named = attribute and not (inside and _is_value(value))
                where = f"{type(value).__name__}.{attribute}" if named else table
                todo.append((part, where, inside and not named))
    return +found


def _is_value(value):
    return hasattr(value, "__struct_fields__") or isinstance(value, tuple)


def _parts(value):
    if isinstance(value, type | ModuleType | BuiltinFunctionType):
        return []
    if isinstance(value, FunctionType):  # Its globals would lead to all of the process.
        return [("", cell) for cell in value.__closure__ or ()]
    if isinstance(value, dict):  # The collector is not told of keys that are strings.
        return [("", part) for item in value.items() for part in item]
    if type(value).__module__.startswith(_OURS) and not isinstance(value, tuple):
        slots = (name for each in type(value).__mro__ for name in getattr(each, "__slots__", ()))
        names = (*getattr(value, "__dict__", ()), *slots)
        return [(name, getattr(value, name, None)) for name in names]
    return [("", part) for part in gc.get_referents(value)]
