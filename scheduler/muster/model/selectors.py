"""Label and node selectors, with Kubernetes' matching rules."""

import re
from collections.abc import Mapping

from msgspec import Struct

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


def _integer(text: str | None) -> int | None:
    if text is None or not _INTEGER.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        return None
    return int(text)


class Requirement(Struct, frozen=True):
    """One expression of a selector. A malformed one accepts nothing."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value, or None for no such label, passes."""
        match self.operator, self.values:
            case "In", _:
                return value in self.values
            case "NotIn", (_, *_):
                return value not in self.values
            case "Exists", ():
                return value is not None
            case "DoesNotExist", ():
                return value is None
            case "Gt" | "Lt", (limit,):
                number, bound = _integer(value), _integer(limit)
                if number is None or bound is None:
                    return False
                return number > bound if self.operator == "Gt" else number < bound
        return False


class LabelSelector(Struct, frozen=True, cache_hash=True):
    """Requirements that must all hold. With none, it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(each.accepts(labels.get(each.key)) for each in self.requirements)


class NodeTerm(Struct, frozen=True, rename="camel"):
    """Requirements on a node's labels and name that must all hold. With none, it matches none."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()
