"""The admin's lever that moves what waits to the front of its queue."""

import json
import shlex
from contextlib import suppress

from msgspec import structs

from muster.kube.dialects.settings import gang_name
from muster.kube.wire.queues import QUEUE_API
from muster.model.errors import InputError
from muster.model.gangs import GangKey
from muster.model.queues import Front, Queue
from muster.model.wire import timestamp
from muster.simulator.advice.levers import Change, Move
from muster.state.events import EntryUpdated
from muster.state.views import Views


def to_the_front(views: Views, name: str, key: GangKey, now: float) -> Move | None:
    """For the workload with this key. None if its queue is unusable, or would refuse its name."""
    with suppress(InputError):
        front = Front(key.namespace, gang_name(key.name.rpartition("/")[2]), now // 1 + 1)
        if path := views.accounts.tree.path(name):
            return _move(views, path[0], front)
    return None


def _move(views: Views, queue: Queue, front: Front) -> Move:
    values = {"namespace": front.namespace, "name": front.name}
    values["createdBefore"] = timestamp(front.created_before)
    document: dict[str, object] = {"spec": {"front": values}}
    if queue.key in views.catalog.of(Queue):
        command = f"kubectl patch mq {queue.key} --type merge -p {_quoted(document)}"
    else:
        header = {"apiVersion": QUEUE_API, "kind": "Queue", "metadata": {"name": queue.key}}
        command = f"echo {_quoted(header | document)} | kubectl create -f -"
    instead = (
        f", in place of {queue.front}" if queue.front and str(queue.front) != str(front) else ""
    )
    text = f"Have an admin move it to the front of the Queue {queue.key}{instead}"
    change = Change("MoveToFront", text, (queue.key,), values, command=command)
    moved = EntryUpdated(structs.replace(queue, front=front))
    return Move((change,), lambda objects: [*objects, moved])


def _quoted(document: object) -> str:
    return shlex.quote(json.dumps(document, separators=(",", ":")))
