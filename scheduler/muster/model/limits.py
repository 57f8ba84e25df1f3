"""Every limit on what one object or file may ask of Muster. docs/limits.md states them."""

from functools import lru_cache

from msgspec import Struct

from muster.model.constraints import Shape
from muster.model.errors import InputError
from muster.model.gangs import GangSpec
from muster.model.selectors import LabelSelector, NodeTerm
from muster.model.subgroups import SubGroup


class LimitError(InputError):
    """Input that may be well formed, but is too large."""


class Limit(Struct, frozen=True):
    most: int
    what: str

    @property
    def complaint(self) -> str:
        """Omits the actual count, so that a pod's condition is not rewritten as the count grows."""
        return f"more than {self.most:,} {self.what}, which is Muster's limit"

    def check(self, count: int) -> None:
        if count > self.most:
            raise LimitError(f"it has {self.complaint}")


GANG_SIZE = Limit(20_000, "members")
GANG_GROUP_SIZE = Limit(100, "gangs")
ROLES = Limit(1_000, "role minimums")
SUBGROUPS = Limit(5_000, "sub-groups")
SUBGROUP_DEPTH = Limit(8, "levels of sub-groups")
SUBGROUP_RULES = Limit(1_000, "rules that put pods in sub-groups")
SUBGROUP_KEYS = Limit(16, "label keys")
STAND_INS = Limit(100_000, "pods in later stages")
TOPOLOGY_KEYS = Limit(16, "topology keys")
NAME_LENGTH = Limit(253, "characters")
ANNOTATION_LENGTH = Limit(32_768, "characters")

RESOURCE_NAMES = Limit(64, "kinds of resource")
POD_TERMS = Limit(100, "pod affinity and spread terms")
EXPRESSIONS = Limit(5_000, "selector terms and expressions")
SELECTOR_VALUES = Limit(20_000, "selector values")
TOLERATIONS = Limit(1_000, "tolerations")
HOST_PORTS = Limit(2_000, "host ports")
CLAIMS = Limit(256, "volume claims")
DEVICE_CLAIMS = Limit(32, "resource claims")

DEVICE_REQUESTS = Limit(128, "device requests and constraints")
DEVICES = Limit(256, "devices")
DEVICE_SEARCH = Limit(20_000, "steps in the search for devices")
SELECTOR_LENGTH = Limit(10_240, "characters")
SELECTOR_TEXT = Limit(32_768, "characters of device selectors")
SELECTOR_COST = Limit(100_000, "steps for one device")
SELECTOR_STEPS_PER_DEVICE = 1_000  # Only what selectors cost beyond this counts toward the total.
SELECTOR_TOTAL_COST = Limit(2_000_000, "selector steps over all devices")
SURVEYED_REQUESTS = 16  # Of one namespace's distinct claims, those that are priced on every node.
ESTIMATES_PER_SURVEYED_REQUEST = 64  # How often its claims are read before it may survey one more.

QUEUE_DEPTH = Limit(32, "levels")
CARDS = Limit(256, "cards")
HYPER_NODE_SELECTORS = Limit(100, "patterns and label expressions")
PATTERN_LENGTH = Limit(1_000, "characters in a pattern")
PATTERN_SIZE = Limit(1_000, "instructions in a compiled pattern")

LISTED_WORKLOADS = Limit(1_000, "waiting workloads")  # In one namespace's `muster-status`.
LISTED_BYTES = Limit(256 * 2**10, "bytes")

FILE_BYTES = Limit(512 * 2**20, "bytes")
NESTING = Limit(100, "levels")
ALIASED_VALUES = Limit(5_000_000, "values")
ALIASED_TEXT = Limit(256 * 2**20, "characters")


def check_gang(spec: GangSpec) -> None:
    GANG_SIZE.check(spec.min_member or 0)
    ROLES.check(len(spec.role_minimums or ()))
    RESOURCE_NAMES.check(len(spec.min_resources or ()))
    TOPOLOGY_KEYS.check(len(spec.required_topology or ()) + len(spec.preferred_topology or ()))
    TOPOLOGY_KEYS.check(len(spec.subgroup_topology or ()))
    SUBGROUP_RULES.check(len(spec.subgroup_rules or ()))
    if spec.subgroup_rules:
        _check_selectors([], [rule.selector for rule in spec.subgroup_rules])
    if spec.subgroups:
        _check_subgroups(spec.subgroups)
    if spec.nodes:
        _check_selectors(list(spec.nodes), [])


@lru_cache(maxsize=256)
def _check_subgroups(root: SubGroup) -> None:
    for count, (path, group) in enumerate(root.walk()):
        SUBGROUPS.check(count)
        SUBGROUP_DEPTH.check(len(path))
        GANG_SIZE.check(group.min_pods)
        SUBGROUPS.check(group.min_groups or 0)
        TOPOLOGY_KEYS.check(len(group.required_topology) + len(group.preferred_topology))


def check_shape(shape: Shape) -> None:
    RESOURCE_NAMES.check(len(shape.kubernetes_requests) - 1)  # All pods take one of `pods`.
    TOLERATIONS.check(len(shape.tolerations))
    HOST_PORTS.check(len(shape.host_ports))
    CLAIMS.check(len(shape.claims))
    DEVICE_CLAIMS.check(len(shape.device_claims))
    terms = [*shape.affinity, *shape.anti_affinity, *(term for _, term in shape.preferred_pods)]
    POD_TERMS.check(len(terms) + len(shape.spread))
    selectors = [shape.node_selector, *(each.selector for each in shape.spread)]
    selectors += (each for term in terms for each in (term.selector, term.namespace_selector))
    nodes = [*(shape.required_nodes or ()), *(term for _, term in shape.preferred_nodes)]
    _check_selectors(nodes, selectors)


def _check_selectors(nodes: list[NodeTerm], selectors: list[LabelSelector | None]) -> None:
    expressions = [each for term in nodes for each in term.match_expressions + term.match_fields]
    expressions += (each for selector in selectors if selector for each in selector.requirements)
    EXPRESSIONS.check(len(nodes) + len(expressions))
    SELECTOR_VALUES.check(sum(len(each.values) for each in expressions))
