"""One gang for the page. Its members come from the state, so a new leader shows the same."""

import re
from itertools import islice

from muster.model.pods import Pod
from muster.runtime.pace import Pace
from muster.runtime.status.lists import waiter
from muster.runtime.status.overview import Overview
from muster.runtime.status.views import View, gpus_in
from muster.runtime.traces.lines import decision_lines
from muster.runtime.traces.record import CycleRecord, clipped
from muster.runtime.traces.tracer import Tracer
from muster.state.views import Outline, Views

_MOST_MEMBERS = 2048
_MOST_BINDS = 8
_NUMBER = re.compile("[0-9]+")


async def gang(overview: Overview, views: Views, gang_id: str) -> View:
    namespace, _, name = gang_id.partition("/")
    named = (each for each in overview.waiters if each.key.name == name)
    waits = next((each for each in named if each.key.namespace == namespace), None)
    found = views.gang_named(gang_id)
    outline = views.outline(found, with_holds=True) if found else Outline()
    pods = found.members.all if found else {}
    charged = next((pod.queue for pod in pods.values() if pod.queue), "")
    view = {
        "id": gang_id,
        "phase": type(found.phase).__name__ if found and pods else "",
        "queue": clipped(waits.queue if waits else charged),
        "quorum": views.status(found).minimum if found else None,
        "waiting": waits and waiter(waits, views, overview.at),
        "membersInAll": len(pods),
        "stages": [clipped(each) for each in outline.stage_lines()],
        "subgroups": [(depth, clipped(text)) for depth, text in outline.tree_lines()],
    }
    members: list[View] = []
    async for batch in Pace().batches(islice(pods.values(), _MOST_MEMBERS)):
        members += [_member(views, pod) for pod in batch]
    return view | {"members": sorted(members, key=_by_rank)}


def cycles(tracer: Tracer, gang_id: str) -> list[View]:
    return [_cycle(each) for each in reversed(tracer.recent(gang_id))]


def _member(views: Views, pod: Pod) -> View:
    state = "Terminating" if pod.terminating else "Gated" if pod.gated else pod.phase
    if waiting := views.waiting(pod.uid):
        state = waiting[1].reason
    return {
        "name": pod.name,
        "state": "Bound" if pod.node and state == "Pending" else state,
        "node": pod.node or views.planned_node(pod),
        "gpus": gpus_in(pod.requests),
        "cards": _cards(views, pod),
    }


def _cards(views: Views, pod: Pod) -> list[str]:
    """Where a node neither slices its cards nor offers them to claims, only its kubelet knows."""
    row, amender = views.row(pod.node), views.catalog.amender
    gpus = filter(None, map(row.cards.card, pod.cards)) if row and row.cards else ()
    claimed = amender.views.devices_of(pod) if amender and pod.node and pod.shape.devices else ()
    return [*(f"card {gpu.index} {gpu.uuid}".strip() for gpu in gpus), *claimed]


def _by_rank(member: View) -> str:
    """So that worker-2 comes before worker-10."""
    return _NUMBER.sub(lambda digits: digits[0].zfill(8), member["name"])


def _cycle(record: CycleRecord) -> View:
    return {
        "traceId": record.trace_id,
        "outcome": record.outcome,
        "members": record.members,
        "reason": record.reason,
        "message": clipped(record.message),
        "whole": record.whole,
        "stages": [*record.stages, record.binding] if record.binds else record.stages,
        "binds": record.notable_binds(_MOST_BINDS),
        "bindsInAll": len(record.binds),
        "decision": [clipped(line) for line in decision_lines(record)],
        "plugins": record.plugin_seconds,
        "links": list(dict.fromkeys(link.trace_id for link in record.links)),
    }
