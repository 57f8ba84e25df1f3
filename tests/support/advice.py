"""Asks for suggestions on manifests, and carries them out on manifests as a user would."""

import copy

from muster.framework import Framework
from muster.framework.config import Config
from muster.model.wire import timestamp
from muster.simulator.admission import admit
from muster.simulator.advice.search import suggest
from muster.simulator.cluster_copy import ClusterCopy, Goal
from muster.simulator.manifests import Manifest
from muster.simulator.simulation import Simulation
from tests.support.manifests import node, queue

GANG = "train"
GPU = "nvidia.com/gpu"


def events_of(manifests, config=None):
    manifests = [Manifest("test", each) for each in copy.deepcopy(manifests)]
    return admit(manifests, framework=config and Framework(config)).events


def copy_of(manifests, config=None):
    """The copy at time zero, and the goal of the gang or Job called `train`."""
    cluster = ClusterCopy(events_of(manifests, config), config or Config(), ("muster",), now=0.0)
    uids = frozenset(pod.uid for pod in cluster.pods if pod.name.startswith(GANG) and not pod.node)
    return cluster, Goal(uids)


def suggestions(manifests):
    return list(suggest(*copy_of(manifests)))


def outcome(manifests):
    """By plain simulation: whether the gang starts at once, and who is evicted."""
    fates = Simulation(Framework(Config()), ["muster"]).run(events_of(manifests))
    at_once = [f for f in fates if f.bound_at_seconds is not None and f.bound_at_seconds < 60]
    evicted = {fate.name for fate in fates if (fate.reason or "").startswith("Preempted")}
    return any(fate.name.startswith(GANG) and not fate.reason for fate in at_once), evicted


def carried_out(manifests, changes):
    manifests = copy.deepcopy(manifests)
    for change in sorted(changes, key=lambda each: each.action == "AddMembers"):
        _carry_out(manifests, change.action, change.objects, change.values)
    if any(each.resubmit for each in changes):
        for each in manifests:
            second = int(each["metadata"]["name"].startswith(GANG))
            each["metadata"]["creationTimestamp"] = timestamp(second)
    return manifests


def _carry_out(manifests, action, objects, values):
    named = [each for each in manifests if each["metadata"]["name"] in objects]
    members = [each for each in manifests if each["metadata"]["name"].startswith(GANG)]
    match action:
        case "AddNodes":
            for number in range(int(values["count"])):
                new = copy.deepcopy(named[0]) if named else node("", gpus=int(values[GPU]))
                new["metadata"]["name"] = name = f"added-{number}"
                labels = new["metadata"].setdefault("labels", {})
                labels |= {key[6:]: text for key, text in values.items() if key[:6] == "label:"}
                labels["kubernetes.io/hostname"] = name
                manifests.append(new)
        case "AddRoom":
            for each in named:
                offered = each["status"]["allocatable"]
                offered[GPU] = str(int(offered[GPU]) + int(values[GPU]))
        case "AddMembers":
            for number in range(int(values["count"])):
                manifests.append(copy.deepcopy(named[0]))
                manifests[-1]["metadata"]["name"] = f"{GANG}-new-{number}"
        case "RaiseLimit" | "RaiseGuarantee":
            named[0]["spec"][action.removeprefix("Raise").lower()].update(values)
        case "CreateQueue":
            manifests.append(queue(objects[0]))
        case "MoveToFront":
            named[0]["spec"]["front"] = dict(values)
        case "Uncordon":
            for each in named:
                each["spec"]["unschedulable"] = False
        case _:
            for each in members:
                _change_member(
                    each["metadata"]["annotations"], each["spec"], action, objects, values
                )


def _change_member(annotations, spec, action, objects, values):
    match action:
        case "Tolerate":
            spec["tolerations"] = [*spec.get("tolerations", ()), dict(values)]
        case "DropNodeSelector":
            spec["nodeSelector"] = {
                k: v for k, v in spec["nodeSelector"].items() if k != values["key"]
            }
        case "LowerQuorum":
            annotations["muster.dev/min-member"] = values["minMember"]
        case "RaisePriority":
            spec["priorityClassName"] = objects[0]
        case "RemoveGates":
            spec.pop("schedulingGates", None)
        case "AllowBorrowing":
            del annotations["muster.dev/preemptible"]
        case "PreferTopology":
            level = annotations.pop("muster.dev/required-topology")
            annotations["muster.dev/preferred-topology"] = level
        case _:
            raise AssertionError(f"no user in these tests knows how to {action}")
