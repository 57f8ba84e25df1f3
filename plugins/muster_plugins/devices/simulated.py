"""In the simulator, plays the claim controller, and the drivers of nodes that are added."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import structs

from muster.framework import Catalog, Entry, Pod
from muster_plugins.devices.claims import key_of
from muster_plugins.devices.entries import (
    FINALIZER,
    NodeSelection,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
)


def with_claims(pod: Pod, catalog: Catalog) -> tuple[Pod, list[Entry]]:
    """The pod with a claim from each of its templates, and those claims that are new."""
    claims, templates = catalog.of(ResourceClaim), catalog.of(ResourceClaimTemplate)
    names, made = dict(pod.generated_claims or {}), list[Entry]()
    for each in pod.shape.device_claims:
        template = templates.get(f"{pod.namespace}/{each.resource_claim_template_name}")
        needs_none = each.name in names and names[each.name] is None
        if template is None or needs_none or key_of(pod, each) in claims:
            continue
        # A StatefulSet's next pod has the same name, but a claim of its own.
        name = names[each.name] = f"{pod.name}-{each.name}-{zlib.crc32(pod.uid.encode()):08x}"
        if (key := f"{pod.namespace}/{name}") not in claims:
            made.append(ResourceClaim(key, key, "0", template.spec, controller_uid=pod.uid))
    return structs.replace(pod, generated_claims=names or None), made


def released(pod: Pod, catalog: Catalog) -> Iterator[Entry]:
    """The claims of a pod that has ended. One that is reserved for no other loses its devices."""
    for key in dict.fromkeys(key_of(pod, each) for each in pod.shape.device_claims):
        if not ((claim := catalog.of(ResourceClaim).get(key or "")) and claim.allocation):
            continue
        others = tuple(each for each in claim.reserved_for if each.uid != pod.uid)
        ours = FINALIZER in claim.finalizers and others != claim.reserved_for
        if not others and (ours or claim.controller_uid == pod.uid):
            finalizers = tuple(each for each in claim.finalizers if each != FINALIZER)
            yield structs.replace(claim, reserved_for=(), allocation=None, finalizers=finalizers)
        elif others != claim.reserved_for:
            yield structs.replace(claim, reserved_for=others)


def slices_like(model: str, nodes: Sequence[str], catalog: Catalog) -> Iterator[ResourceSlice]:
    """The slices that new nodes would have, if each had the devices of the node `model`."""
    own = [each for each in catalog.of(ResourceSlice).values() if each.node == model]
    counts = Counter((each.pool, each.generation) for each in own)
    for node in nodes:
        for each in own:
            pool, where = f"{each.pool[1]}/{node}", NodeSelection(node)
            yield structs.replace(
                each,
                key=f"{each.key}/{node}",
                pool=(each.pool[0], pool),
                slice_count=counts[each.pool, each.generation],
                node=node,
                devices=tuple(
                    structs.replace(device, id=device.id._replace(pool=pool), nodes=where)
                    for device in each.devices
                ),
            )
