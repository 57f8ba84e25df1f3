"""Label and node selectors, with Kubernetes' matching rules."""

import re
from collections.abc import Mapping

from msgspec import Struct

from muster.model.nodes import Node

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


def integer(text: str | None) -> int | None:
    if text is None or not _INTEGER.fullmatch(text) or not -(2**63) <= int(text) < 2**63:
        return None
    return int(text)


class Requirement(Struct, frozen=True, gc=False):
    """One expression of a selector. A malformed one accepts nothing."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    @property
    def bound(self) -> int | None:
        """The number that a well-formed Gt or Lt compares with."""
        compares = self.operator in ("Gt", "Lt") and len(self.values) == 1
        return integer(self.values[0]) if compares else None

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
            case "Gt" | "Lt", _:
                number, bound = integer(value), self.bound
                if number is None or bound is None:
                    return False
                return number > bound if self.operator == "Gt" else number < bound
        return False


class LabelSelector(Struct, frozen=True, cache_hash=True):
    """Requirements that must all hold. With none, it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(each.accepts(labels.get(each.key)) for each in self.requirements)


class NodeTerm(Struct, frozen=True, cache_hash=True, rename="camel", gc=False):
    """Requirements on a node's labels and name that must all hold. With none, it matches none."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    @property
    def can_match(self) -> bool:
        """False if the term is empty, or selects by any field but a single name."""
        fields = self.match_fields
        well_formed = all(each.key == "metadata.name" and len(each.values) == 1 for each in fields)
        return well_formed and bool(self.match_expressions or fields)

    @property
    def complexity(self) -> int:
        requirements = self.match_expressions + self.match_fields
        return 1 + sum(1 + len(each.values) // 50 for each in requirements)

    def matches(self, node: Node) -> bool:
        """For one node. The `nodeaffinity` plugin applies the same rules to arrays of nodes."""
        return (
            self.can_match
            and all(each.accepts(node.labels.get(each.key)) for each in self.match_expressions)
            and all(each.accepts(node.name) for each in self.match_fields)
        )
