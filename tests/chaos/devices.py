"""The checker's own record of ResourceClaims: which devices each has, and for which pods."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    namespace: str
    name: str
    owner: str  # The UID of the pod that it was made for.
    devices: frozenset  # Each is (pool, name), and a pool has its node's name.
    reserved_for: frozenset

    @classmethod
    def of(cls, manifest):
        metadata, status = manifest["metadata"], manifest.get("status", {})
        results = status.get("allocation", {}).get("devices", {}).get("results", ())
        return cls(
            namespace=metadata.get("namespace", ""),
            name=metadata["name"],
            owner=next((each["uid"] for each in metadata.get("ownerReferences", ())), ""),
            devices=frozenset((each["pool"], each["device"]) for each in results),
            reserved_for=frozenset(each["uid"] for each in status.get("reservedFor", ())),
        )


class Claims:
    def __init__(self):
        self.by_name = {}

    def put(self, claim, *, gone):
        """Returns the breaches that this version of a claim begins."""
        old = self.by_name.pop(claim.name, None)
        if gone:
            return []
        new = claim.devices - (old.devices if old else set())
        breaches = [
            f"devices: {'/'.join(device)} is in both {other.name} and {claim.name}"
            for other in self.by_name.values()
            for device in sorted(new & other.devices)
        ]
        self.by_name[claim.name] = claim
        return breaches

    def serve(self, pod):
        """Whether a bound pod has all of its devices, on its node, and reserved for it."""
        claim = self.by_name.get(pod.claim)
        pools = (
            [pool for pool, _ in claim.devices] if claim and pod.uid in claim.reserved_for else []
        )
        return pools == [pod.node] * pod.claimed

    def keep_devices(self, pod):
        return pod.claim in self.by_name and bool(self.by_name[pod.claim].devices)

    def stranded(self, placed):
        """The claims that keep devices for none of these pods, which are given by UID."""
        claims = self.by_name.values()
        return [
            each.name for each in claims if each.devices and each.reserved_for.isdisjoint(placed)
        ]
