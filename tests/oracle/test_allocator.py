"""The device allocator against brute force, which reads the manifests by itself."""

from collections import Counter
from itertools import combinations_with_replacement, product

import pytest

from muster_plugins.devices.needs import Shortage
from tests.support.allocation import allocated_in, results_of
from tests.support.device_cases import FEATURES, Case

CASES_EACH = 100


def number(quantity):
    return int(quantity.removesuffix("Gi"))


def values(device):
    attributes = {name: next(iter(each.values())) for name, each in device["attributes"].items()}
    return attributes | {"memory": number(device["capacity"]["memory"]["value"])}


def share(wanted, device):
    """The GiB that a request would consume: more than there is, if the policy forbids it."""
    memory = device["capacity"]["memory"]
    policy = memory.get("requestPolicy", {})
    if "capacity" not in wanted:
        return number(policy.get("default", memory["value"]))
    valid = {key: number(each) for key, each in policy.get("validRange", {}).items()}
    sizes = range(valid.get("min", 0), valid.get("max", 99) + 1, valid.get("step", 1))
    sizes = map(number, policy["validValues"]) if "validValues" in policy else sizes
    return next((n for n in sizes if n >= number(wanted["capacity"]["requests"]["memory"])), 999)


def tolerates(wanted, taint):
    return any(
        all(each.get(field, taint[field]) == taint[field] for field in ("key", "value", "effect"))
        for each in wanted.get("tolerations", ())
    )


class BruteForce:
    """A solution lists, for each request, its claim, name, specification and devices' names."""

    def __init__(self, case):
        self.case = case
        self.devices = {each["name"]: each for _, each in case.reachable}
        results = results_of(case.resident) if case.resident else []
        self.results = [each for each in results if not each.get("adminAccess")]
        self.consumed = Counter(
            {
                r["device"]: number(r["consumedCapacity"]["memory"])
                for r in results
                if "shareID" in r
            }
        )

    def solutions(self):
        ways = [
            list(self.ways(position, request))
            for position, claim in enumerate(self.case.claims)
            for request in claim["spec"]["devices"]["requests"]
        ]
        return filter(self.is_valid, product(*ways))

    def ways(self, claim, request):
        options = {f"{request['name']}/{o['name']}": o for o in request.get("firstAvailable", ())}
        for name, wanted in (options or {request["name"]: request["exactly"]}).items():
            tests = [
                self.case.meanings[s["cel"]["expression"]] for s in wanted.get("selectors", ())
            ]
            selected = [
                key
                for key, each in sorted(self.devices.items())
                if all(test(values(each)) for test in tests)
                and self.consumed[key] + share(wanted, each) <= values(each)["memory"]
            ]
            if "count" in wanted:
                for chosen in combinations_with_replacement(selected, wanted["count"]):
                    if self.is_valid([(claim, name, wanted, chosen)]):
                        yield claim, name, wanted, chosen
            elif selected and not self.case.incomplete:
                yield claim, name, wanted, selected

    def is_valid(self, solution):
        in_use = [each["device"] for each in self.results]
        taken, own, consumed = set(in_use), set(), self.consumed.copy()
        for claim, _, wanted, chosen in solution:
            for name in chosen:
                device = self.devices[name]
                if not all(tolerates(wanted, taint) for taint in device.get("taints", ())):
                    return False
                if device.get("allowMultipleAllocations"):
                    consumed[name] += share(wanted, device)
                    if consumed[name] > values(device)["memory"]:
                        return False
                elif (claim, name) in own or (name in taken and not wanted.get("adminAccess")):
                    return False
                else:
                    own.add((claim, name))
                    taken.add(name)
                    in_use.append(name)
        quarters = [
            (use["counterSet"], counter)
            for name in in_use
            for use in self.devices[name].get("consumesCounters", ())
            for counter in use["counters"].keys() - {"memory"}
        ]
        return len(quarters) == len(set(quarters)) and self.meets_constraints(solution)

    def meets_constraints(self, solution):
        for position, claim in enumerate(self.case.claims):
            for constraint in claim["spec"]["devices"].get("constraints", ()):
                attribute = constraint.get("matchAttribute") or constraint["distinctAttribute"]
                found = [
                    values(self.devices[each]).get(attribute.removeprefix(f"{self.case.driver}/"))
                    for owner, name, _, chosen in solution
                    if owner == position and {name, name[0]} & {*constraint.get("requests", "ab")}
                    for each in chosen
                ]
                expected = len(found[:1] if "matchAttribute" in constraint else found)
                if None in found or len(set(found)) != expected:
                    return False
        return True


@pytest.mark.parametrize("feature", FEATURES)
def test_claims_are_allocated_validly_whenever_they_can_be(feature):
    outcomes = Counter()
    for seed in (f"{feature}/{index}" for index in range(CASES_EACH)):
        case = Case("n1", seed, feature)
        found = allocated_in(case)
        solutions = [
            [(claim, name, device) for claim, name, _, chosen in each for device in chosen]
            for each in BruteForce(case).solutions()
        ]
        outcomes[bool(solutions)] += 1
        if isinstance(found, Shortage):
            assert not solutions, (seed, found)
            assert not found.error, (seed, found)
            assert "given up" not in found.text, seed
            continue
        ours = sorted(
            (position, each["request"], each["device"])
            for position, claim in enumerate(found)
            for each in results_of(claim)
        )
        assert ours in solutions, seed
        assert ours[0][1] == solutions[0][0][1], f"{seed}: an earlier alternative would do"
    assert min(outcomes[True], outcomes[False]) >= CASES_EACH / 5
