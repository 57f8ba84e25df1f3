"""A cycle's start and end, annotations, steps, and a wait before the bind."""

from muster.framework import (
    BindContext,
    BindContextHandler,
    Catalog,
    Cause,
    CycleState,
    Framework,
    Plugin,
    Reason,
    SchedulingContext,
    Snapshot,
)
from muster.model.catalog import DisruptionBudget, Job, Namespace, PriorityClass
from muster.model.steps import (
    AdvertiseSlices,
    LockPodGroup,
    NominateNode,
    ReserveVolume,
    SelectNode,
    Step,
)
from muster.model.storage import (
    Attachment,
    Capacity,
    Claim,
    CsiDriver,
    CsiNode,
    StorageClass,
    Volume,
)

KINDS = (
    *(DisruptionBudget, Job, Namespace, PriorityClass),
    *(Attachment, Capacity, Claim, CsiDriver, CsiNode, StorageClass, Volume),
)


class Binding(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        assert isinstance(self, BindContextHandler)
        self._framework = framework
        self._in_cycle = False
        framework.add_pre_bind_fn(_wait_for_claim)

    def on_cycle_start(self, framework: Framework) -> None:
        assert not self._in_cycle
        assert "planned" not in framework.cycle_state
        assert isinstance(framework.context, SchedulingContext)
        assert isinstance(framework.snapshot, Snapshot)
        for kind in KINDS:
            assert isinstance(framework.snapshot.catalog.epoch(kind), int)
            assert all(
                isinstance(each, kind) for each in framework.snapshot.catalog.of(kind).values()
            )
        self._in_cycle = True
        framework.cycle_state["planned"] = []

    def setup_bind_context_extension(self, state: CycleState, context: BindContext) -> None:
        state["planned"].append(context.pod.name)
        context.annotations["example.com/planned"] = f"{len(state['planned'])} on {context.node}"
        if "steps" in context.pod.labels:
            context.steps.extend(_steps(context, self._framework.snapshot.catalog))
        if claim := context.pod.labels.get("needs-claim"):
            context.extensions["binding"] = claim

    def on_cycle_end(self, framework: Framework) -> None:
        assert "planned" in framework.cycle_state
        self._in_cycle = False


def _steps(context: BindContext, catalog: Catalog) -> list[Step]:
    pod, node = context.pod, context.node
    volume = catalog.of(Volume)["disk"]
    first, second = (catalog.of(Claim)[f"{pod.namespace}/{name}"] for name in ("first", "second"))
    return [
        AdvertiseSlices(node, "nvidia.com/gpu-7gb"),
        LockPodGroup(pod.gang_key._replace(name="other"), pod.annotations["example.com/uid"]),
        NominateNode(pod.namespace, pod.name, pod.uid, node),
        ReserveVolume(volume.key, volume.uid, volume.resource_version, first.key, first.uid),
        SelectNode(second.key, second.uid, second.resource_version, node),
    ]


def _wait_for_claim(context: BindContext, catalog: Catalog) -> Cause | None:
    name = context.extensions["binding"]
    if name == "forbidden":
        return Cause(Reason.ERROR, "That claim is forbidden.")
    if f"{context.pod.namespace}/{name}" in catalog.of(Claim):
        return None
    return Cause(Reason.REFUSED, f"The claim {name} does not exist yet.")
