"""Which failed deletes count as refusals."""

from types import SimpleNamespace

import anyio
import msgspec
import pytest

from muster.kube.client import ApiError, UnreachableError
from muster.kube.wire.pods import read_pod
from muster.runtime import evictor
from muster.runtime.inbox import Inbox
from muster.state.effects import DeletePod
from muster.state.events import DeletionRefused
from tests.support.manifests import pod
from tests.support.waiting import eventually

VICTIM = msgspec.json.encode(pod("p", metadata={"namespace": "a", "uid": "u"}, nodeName="n"))
FORBIDDEN, TIMEOUT = ApiError(403, "Forbidden", "no"), UnreachableError("timed out")


@pytest.mark.parametrize(
    ("errors", "refused"),
    [
        pytest.param({"DELETE": FORBIDDEN}, True, id="policy"),
        pytest.param({"DELETE": ApiError(500, "InternalError", "")}, True, id="failing webhook"),
        pytest.param({"DELETE": TIMEOUT}, True, id="hanging webhook"),
        pytest.param({"PATCH": FORBIDDEN}, True, id="condition refused"),
        pytest.param({"DELETE": FORBIDDEN, "GET": FORBIDDEN}, True, id="RBAC"),
        pytest.param({"DELETE": ApiError(429, "TooManyRequests", "")}, False, id="throttled"),
        pytest.param(dict.fromkeys(("DELETE", "PATCH", "GET"), TIMEOUT), False, id="outage"),
    ],
)
async def test_the_state_hears_of_the_third_refusal(monkeypatch, errors, refused):
    failures, posted, inbox = [], [], Inbox()

    async def request(method, *arguments, **options):
        if method in errors:
            raise errors[method]
        return VICTIM

    monkeypatch.setattr(evictor, "back_off_seconds", lambda *_: failures.append(1) or 0.001)
    state = SimpleNamespace(wants_deletion=lambda pod: len(failures) < 3)
    client = SimpleNamespace(request=request, may_write=lambda: True)
    deleting = evictor.Evictor(state, inbox, client, posted.append)
    deleting.put(DeletePod(read_pod(VICTIM), "To make room.", preempted=True))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(deleting.lane.run)
        await eventually(lambda: len(failures) >= 3)
        tasks.cancel_scope.cancel()

    assert inbox.take() == [DeletionRefused("u")] * refused
    assert [(each.type, each.reason) for each in posted] == [("Warning", "FailedDelete")] * refused
