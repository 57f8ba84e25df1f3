"""NVIDIA's devices and claims for them, and a core that plays the API server and the controller."""

import copy

import msgspec

from muster.model.resources import GPU, GPU_PARTS
from muster.state import effects, events
from muster_plugins.devices.entries import FINALIZER
from muster_plugins.devices.steps import ReleaseClaim, ReserveClaim
from tests.support import resource_api
from tests.support.core import Core
from tests.support.manifests import node
from tests.support.resource_api import device, device_class, resource

NVIDIA = "gpu.nvidia.com"
H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB"


def having(attribute, value):
    return f"device.attributes['{NVIDIA}'].{attribute} == '{value}'"


def nvidia_classes():
    driver = f"device.driver == '{NVIDIA}'"
    return [
        device_class(NVIDIA, f"{driver} && {having('type', 'gpu')}"),
        device_class("mig.nvidia.com", f"{driver} && {having('type', 'mig')}"),
    ]


def card(name, product=H100, memory="80Gi", **attributes):
    attributes = {"type": "gpu", "productName": product, **attributes}
    return device(name, capacity={"memory": memory}, **attributes)


def cards(count, product=H100, first=0, **options):
    return [card(f"gpu-{n}", product, **options) for n in range(first, first + count)]


def resource_slice(pool, devices, driver=NVIDIA, **where):
    """The pool is the node of that name, unless `where` has another way to reach it."""
    where = where or {"nodeName": pool}
    name = f"{pool}-{driver}"
    return resource_api.resource_slice(name, devices, driver=driver, pool={"name": pool}, **where)


def device_nodes(count, gpus, product=H100, *, first=1, **options):
    """n1, n2 and so on, with their slices. Their kubelets offer no GPUs."""
    names = [f"n{number}" for number in range(first, first + count)]
    slices = [resource_slice(name, cards(gpus, product)) for name in names]
    return [*(node(name, gpus=0, **options) for name in names), *slices]


def wanted(count=1, *expressions, of=NVIDIA, **fields):
    """An `exactly`, or an alternative. A count of None is `All`."""
    return resource_api.wanted("All" if count is None else count, *expressions, of=of, **fields)


def _claim_spec(alternatives):
    first, *others = alternatives or [wanted()]
    named = [{"name": f"a{at}", **each} for at, each in enumerate(alternatives)]
    request = {"firstAvailable": named} if others else {"exactly": first}
    return {"devices": {"requests": [{"name": "gpu", **request}]}}


def claim_template(name, *alternatives, **metadata):
    return resource("ResourceClaimTemplate", name, {"spec": _claim_spec(alternatives)}, **metadata)


def claim(name, *alternatives, **metadata):
    return resource("ResourceClaim", name, _claim_spec(alternatives), **metadata)


def allocated(manifest, node_name, *devices):
    """The claim as someone else has allocated it, for no pod."""
    results = [
        {"request": "gpu", "driver": NVIDIA, "pool": node_name, "device": d} for d in devices
    ]
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name]}]}
    allocation = {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}}
    return manifest | {"status": {"allocation": allocation}}


def from_template(*names):
    """The keywords for `pod` or `gang` by which each pod gets its own claims."""
    return {"resourceClaims": [{"name": n, "resourceClaimTemplateName": n} for n in names]}


def sharing(name):
    return {"resourceClaims": [{"name": name, "resourceClaimName": name}]}


class Claiming(Core):
    """Has NVIDIA's classes, and the templates `one`, `two` and `four` for as many GPUs."""

    def __init__(self, *manifests, **options):
        self.creates_claims = self.clears_claims = True
        self.claim_writes = []  # The name of the claim, for each.
        self.unwritable = set()
        counts = {"one": 1, "two": 2, "four": 4}
        templates = [claim_template(name, wanted(count)) for name, count in counts.items()]
        super().__init__(*nvidia_classes(), *templates, *manifests, **options)

    def all_of(self, kind):
        return {name: each for (of, name), each in self.objects.items() if of == kind}

    @property
    def devices(self):
        """Those of each allocated claim, as "pool/device"."""
        return {
            name: [f"{r['pool']}/{r['device']}" for r in found["devices"]["results"]]
            for name, each in self.all_of("ResourceClaim").items()
            if (found := each.get("status", {}).get("allocation"))
        }

    def reserved(self, name):
        status = self.objects["ResourceClaim", name].get("status", {})
        return [each["name"] for each in status.get("reservedFor", ())]

    def used(self, queue="default", resource=GPU):
        parts = GPU_PARTS if resource.startswith(GPU) else 1
        return self.state.views.accounts.used(queue).get(resource, 0) / parts

    def step(self):
        return super().step() or self._control()

    def answer(self, effect, *, run=True):
        if isinstance(effect, effects.BindPod):
            for name in self._claims_of(self.objects.get(("Pod", effect.pod.name))):
                assert effect.pod.name in self.reserved(name), f"{effect.pod} is bound too early"
        if not isinstance(getattr(effect, "step", None), ReserveClaim | ReleaseClaim):
            super().answer(effect, run=run)
            return
        patches = self.framework.steps.patches(effect.step)
        error = self.write(patches) if self.state.wants_step(effect.plan_id) else None
        self.state.apply(events.StepFinished(effect.plan_id, error), self.now)
        if run:
            self.run()

    def write(self, patches):
        """Send one step's patches, as the service does. Returns the error."""
        version = None
        for patch in patches:
            name, body = patch.key.removeprefix("default/"), copy.deepcopy(patch.body)
            stored, stated = self.objects.get(("ResourceClaim", name)), body["metadata"]
            version = version or stated["resourceVersion"]
            if not stored or name in self.unwritable:
                return "500 broken"
            if version != stored["metadata"]["resourceVersion"]:
                return "409 Conflict"
            self.claim_writes.append(name)
            self.patch("ResourceClaim", name, msgspec.to_builtins(body), run=False)
            version = stored["metadata"]["resourceVersion"]
            self._check_devices()
        return None

    def _check_devices(self):
        claims = self.all_of("ResourceClaim").values()
        found = [each.get("status", {}).get("allocation") for each in claims]
        results = [r for each in found if each for r in each["devices"].get("results", ())]
        whole = [r for r in results if not (r.get("adminAccess") or r.get("shareID"))]
        assert len({(r["driver"], r["pool"], r["device"]) for r in whole}) == len(whole)

    def _claims_of(self, pod):
        status = pod.get("status", {}).get("resourceClaimStatuses", ()) if pod else ()
        references = (*pod["spec"].get("resourceClaims", ()), *status) if pod else ()
        return [each["resourceClaimName"] for each in references if "resourceClaimName" in each]

    def _control(self):
        """One pass of the claim controller and the garbage collector. True if they changed any."""
        pods, changed = self.all_of("Pod"), False
        for name, pod in pods.items() if self.creates_claims else ():
            changed |= self._create_claims(name, pod)
        live = {
            pod["metadata"]["uid"]
            for pod in pods.values()
            if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        }
        for name, each in self.all_of("ResourceClaim").items() if self.clears_claims else ():
            reserved = each.get("status", {}).get("reservedFor", [])
            kept = [one for one in reserved if one["uid"] in live]
            if any(o["uid"] not in live for o in each["metadata"].get("ownerReferences", ())):
                self.delete("ResourceClaim", name, run=False)
            elif kept != reserved:
                clears = not kept and FINALIZER in each["metadata"].get("finalizers", ())
                status = {"reservedFor": kept} | ({"allocation": None} if clears else {})
                self.patch("ResourceClaim", name, {"status": status}, run=False)
            else:
                continue
            changed = True
        return changed

    def _create_claims(self, name, pod):
        made = pod.get("status", {}).get("resourceClaimStatuses", [])
        for each in pod["spec"].get("resourceClaims", ()):
            found = self.objects.get(
                ("ResourceClaimTemplate", each.get("resourceClaimTemplateName"))
            )
            if found and all(one["name"] != each["name"] for one in made):
                owner = {"kind": "Pod", "name": name, "uid": pod["metadata"]["uid"]}
                owners, own = [owner | {"controller": True}], f"{name}-{each['name']}"
                if ("ResourceClaim", own) in self.objects:
                    return False  # An earlier pod of that name had it.
                spec = found["spec"]["spec"]
                self.add(resource("ResourceClaim", own, spec, ownerReferences=owners), run=False)
                made = [*made, {"name": each["name"], "resourceClaimName": own}]
                self.patch("Pod", name, {"status": {"resourceClaimStatuses": made}}, run=False)
                return True
        return False
