"""KAI, Kueue, HyperNodes and the versions of a kind, on a cluster that gains them later."""

from msgspec import structs

from muster.kube import kinds
from muster.kube.reading import Reader
from muster.runtime import informers
from muster.sandbox.definitions import minimal_definition
from muster.state.events import PodGroupDeleted, PodGroupUpdated
from tests.support.dialects import (
    KUEUE,
    custom,
    hyper_node,
    kai_group,
    kai_pods,
    kueue_pods,
    pinned_to,
    racked,
    racks_of,
)
from tests.support.gangs import Gangs, definition
from tests.support.manifests import member_of, pod, pod_group
from tests.support.waiting import eventually

KAI = "scheduling.run.ai/v2alpha2"
HYPER_NODES = "topology.volcano.sh/v1alpha1"
RELEASED_GROUPS = ["", "batch", "policy", "storage.k8s.io", "scheduling.volcano.sh"]


async def grant(cluster, name, *rules):
    header = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
    rules = [{"apiGroups": groups, "resources": [kind], "verbs": ["*"]} for groups, kind in rules]
    account = {"kind": "ServiceAccount", "name": "muster", "namespace": cluster.namespace}
    binding = {"subjects": [account], "roleRef": {"kind": "ClusterRole", "name": name}}
    await cluster.create(header | {"kind": "ClusterRole", "rules": rules})
    await cluster.create(header | {"kind": "ClusterRoleBinding", **binding})


async def test_dialects_whose_kinds_and_rights_come_later(pristine_cluster):
    """One test, since each step needs what those before it have installed."""
    cluster, gangs = pristine_cluster, Gangs(pristine_cluster)
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "muster"}}
    await cluster.create_all([account, definition("volcano")])
    await grant(cluster, "old", (RELEASED_GROUPS, "*"), (["scheduling.k8s.io"], "priorityclasses"))
    kubeconfig = await cluster.service_account_kubeconfig("muster")
    await cluster.start_muster("--no-leader-elect", kubeconfig=kubeconfig)
    await cluster.create(minimal_definition(KAI, "PodGroup", namespaced=True))
    await cluster.create(minimal_definition(HYPER_NODES, "HyperNode", namespaced=False))
    await gangs.add_nodes(racked(a1=4, a2=3, b1=3))

    await a_share_of_a_card_waits(cluster, gangs)
    await a_gang_follows_kueues_pins(cluster, gangs)

    tree = [{"name": name, "minMember": 4} for name in "abc"]
    await cluster.create(kai_group("kai", subGroups=tree, minSubGroup=2))
    await cluster.create_all(kai_pods("kai", a=4, b=4, c=4))
    await cluster.create(pod_group("volcano", "v", 5, networkTopology={"highestTierAllowed": 2}))
    await cluster.create_all(pod(f"v-{at}", 1, **member_of("volcano", "v")) for at in range(5))
    await gangs.waiting("kai", "WaitingForPodGroup", "list and watch podgroups.scheduling.run.ai")
    await gangs.waiting("v", "InvalidSpec", "list and watch hypernodes.topology.volcano.sh")
    await grant(cluster, "new", ([api.partition("/")[0] for api in (KAI, HYPER_NODES)], "*"))

    await two_of_three_sub_groups_start(cluster, gangs)
    await a_gang_waits_for_a_hyper_node_that_fits(cluster, gangs)


async def a_share_of_a_card_waits(cluster, gangs):
    await cluster.create(pod("share", annotations={"gpu-memory": "8000"}))
    await gangs.waiting("share", "Unsupported", "nvidia.com/gpu-8gb")


async def a_gang_follows_kueues_pins(cluster, gangs):
    slices = {f"{KUEUE}/podset-slice-required-topology": "rack", f"{KUEUE}/podset-slice-size": "4"}
    gates = [{"name": f"{KUEUE}/topology"}]
    await cluster.create_all(kueue_pods("k", 4, annotations=slices, schedulingGates=gates))
    pins = {"k-0": "b1-2", "k-1": "a1-1", "k-2": "a2-0", "k-3": "a1-3"}
    for name, node in list(pins.items())[:3]:
        await cluster.patch("Pod", name, pinned_to(node))
    await gangs.waiting("k-2", "WaitingForMembers", "of the 4 members")
    assert await gangs.places("k") == {}
    await cluster.patch("Pod", "k-3", pinned_to(pins["k-3"]))
    assert await gangs.bound("k", 4) == pins
    await gangs.remove("k")


async def two_of_three_sub_groups_start(cluster, gangs):
    places = await gangs.bound("kai", 8)
    (left_out,) = set("abc") - {name.split("-")[1] for name in places}
    await gangs.waiting(f"kai-{left_out}", "Unschedulable")
    assert await gangs.places("kai") == places
    await gangs.remove("kai")


async def a_gang_waits_for_a_hyper_node_that_fits(cluster, gangs):
    await cluster.create(hyper_node("a2", 1, "^a2-"))
    await cluster.create(hyper_node("b1", 1, {"block": "b"}))
    await cluster.create(hyper_node("spine", 2, "a2", of="HyperNode"))
    await gangs.waiting("v", "Unschedulable", "HyperNode tier 2")
    both = hyper_node("spine", 2, "a2", "b1", of="HyperNode")
    await cluster.patch(f"{HYPER_NODES}/HyperNode", "spine", both)
    assert racks_of(await gangs.bound("v", 5)) == {"a2", "b1"}


async def test_the_best_version_that_is_served_is_followed(cluster, monkeypatch):
    """No CRD can serve `scheduling.k8s.io`, so Kubernetes' own PodGroup has another group here."""
    monkeypatch.setattr(informers, "_DISCOVERY_SECONDS", 0.05)
    better, old = "versions.example.com/v1beta1", "versions.example.com/v1alpha2"
    kind = structs.replace(
        kinds.POD_GROUPS["kubernetes"], api_version=better, other_versions=(old,)
    )
    groups = {}

    async def submit(events):
        for event in events:
            if isinstance(event, PodGroupUpdated):
                groups[event.group.key] = event.group
            elif isinstance(event, PodGroupDeleted):
                del groups[event.key]

    def has(version, min_count):
        sizes = [each.spec.min_member for each in groups.values()]
        served = following.served.get(kind)
        return served and (served.api_version, sizes) == (version, [min_count])

    crd = await cluster.create(minimal_definition(old, "PodGroup", namespaced=True))
    spec = {"schedulingPolicy": {"gang": {"minCount": 2}}}
    await cluster.create(custom(old, "PodGroup", "g", spec))
    following = informers.Informers(cluster.client, submit)
    cluster.background(following.run([kind]))
    await eventually(lambda: has(old, 2))
    (listed,) = await Reader(cluster.client, cluster.namespace).events(kind)
    assert listed.group.spec.min_member == 2

    (version,) = crd["spec"]["versions"]
    versions = [version, version | {"name": "v1beta1", "storage": False}]
    await cluster.patch(crd["kind"], crd["metadata"]["name"], {"spec": {"versions": versions}})
    await eventually(lambda: has(better, 2))
    await cluster.delete(crd["kind"], crd["metadata"]["name"])
    await eventually(lambda: not groups)
