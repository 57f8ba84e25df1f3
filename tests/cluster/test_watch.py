"""Watches and discovery against a real API server, through a proxy that spoils connections."""

import json
import time

import anyio
import pytest
from structlog.testing import capture_logs

from muster.kube.client import ApiError
from muster.kube.discovery import Served, served
from muster.kube.watch import Removed, Watch
from tests.support.proxy import answer, cut_mid_line, hang
from tests.support.waiting import eventually

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


class Mirror:
    """A watch and all that it has delivered, as `+name` and `-name`."""

    def __init__(self, client, path, **options):
        self.story = []
        self.objects = {}
        self.open = anyio.Event()
        self.open.set()
        self.waiting = False
        self.watch = Watch(client, path, self._deliver, **options)

    async def _deliver(self, changes):
        self.waiting = True
        await self.open.wait()
        self.waiting = False
        for change in changes:
            if isinstance(change, Removed):
                assert self.objects.pop(change.name)["metadata"]["uid"] == change.uid
                self.story.append(f"-{change.name}")
            else:
                found = json.loads(bytes(change.raw))
                self.objects[found["metadata"]["name"]] = found
                self.story.append(f"+{found['metadata']['name']}")

    async def told(self, count):
        await eventually(lambda: len(self.story) >= count)
        return self.story


@pytest.fixture
def follow(cluster, proxy, proxied_client):
    async def follow(kind="ConfigMap", **options):
        mirror = Mirror(proxied_client, await cluster.path(kind), **options)
        mirror.task = cluster.background(mirror.watch.run())
        await eventually(lambda: mirror.watch.synced.is_set() and watches(proxy))
        return mirror

    return follow


def note(name, text=""):
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name},
        "data": {"text": text},
    }


def definition(group):
    schema = {"openAPIV3Schema": {"type": "object"}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"widgets.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def is_watch(call):
    return call.is_watch


def watches(proxy):
    return [call for call in proxy.calls if call.is_watch]


def lists(proxy):
    return [call for call in proxy.calls if not call.is_watch]


async def test_changes_follow_the_list_in_order(cluster, follow):
    await cluster.create(note("a"))
    mirror = await follow()
    assert mirror.story == ["+a"]

    await cluster.create(note("b"))
    await cluster.patch("ConfigMap", "a", {"data": {"text": "new"}})
    await cluster.delete("ConfigMap", "b")

    assert await mirror.told(4) == ["+a", "+b", "+a", "-b"]
    assert mirror.objects["a"]["data"] == {"text": "new"}


async def test_a_list_starts_again_if_a_page_expires(cluster, proxy, follow):
    names = [f"note-{index:03}" for index in range(510)]
    await cluster.create_all(map(note, names))
    proxy.inject(answer(410), when=lambda call: "continue" in call.query, times=1)

    mirror = await follow()

    assert mirror.story == [f"+{name}" for name in names]
    assert ["continue" in call.query for call in lists(proxy)] == [False, True, False, True]
    assert not any("resourceVersion" in call.query for call in lists(proxy))


async def test_a_line_may_be_larger_than_any_buffer(cluster, follow):
    mirror = await follow()
    text = "<" * 1_000_000  # each is escaped to six bytes

    await cluster.create(note("huge", text))

    assert await mirror.told(1) == ["+huge"]
    assert mirror.objects["huge"]["data"]["text"] == text


async def test_a_stream_cut_mid_line_resumes_without_a_list(cluster, proxy, follow):
    cut = proxy.inject(cut_mid_line, when=is_watch, times=2)
    mirror = await follow()

    await cluster.create_all([note("a"), note("b")])

    assert await mirror.told(2) == ["+a", "+b"]
    assert (cut.hits, len(lists(proxy))) == (2, 1)


async def test_a_silent_connection_is_replaced(cluster, proxy, follow):
    mirror = await follow(silence_seconds=2)
    await cluster.create(note("a"))
    await mirror.told(1)

    proxy.silence()
    await cluster.create(note("b"))

    assert await mirror.told(2) == ["+a", "+b"]
    assert len(lists(proxy)) == 1


async def test_a_bookmark_moves_the_resume_point(proxy, follow):
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "marked"}}}
    proxy.inject(answer(200, json.dumps(bookmark) + "\n"), when=is_watch, times=1)
    proxy.inject(hang, when=is_watch)

    mirror = await follow()

    await eventually(lambda: len(watches(proxy)) == 2)
    assert watches(proxy)[0].query["allowWatchBookmarks"] == "true"
    assert watches(proxy)[1].query["resourceVersion"] == "marked"
    assert mirror.story == []


@pytest.mark.parametrize(
    "fault",
    [answer(410), answer(200, json.dumps(EXPIRED) + "\n"), answer(200, "<html>\n")],
    ids=["status", "event", "garbage"],
)
async def test_lost_history_is_made_up_by_a_diff(cluster, proxy, follow, fault):
    await cluster.create_all(map(note, ["edited", "gone", "kept", "reborn"]))
    proxy.inject(hang, when=is_watch, times=1)
    mirror = await follow()
    mirror.story.clear()
    await cluster.patch("ConfigMap", "edited", {"data": {"text": "new"}})
    await cluster.delete("ConfigMap", "gone")
    await cluster.delete("ConfigMap", "reborn")
    await cluster.create_all([note("new"), note("reborn")])

    proxy.inject(fault, when=is_watch, times=1)
    proxy.hang_up()

    assert await mirror.told(5) == ["-gone", "+edited", "+new", "-reborn", "+reborn"]


async def test_events_that_share_a_chunk_with_an_error_are_delivered(cluster, proxy, follow):
    async def expire_after_an_event(call):
        events = [{"type": "ADDED", "object": await cluster.create(note("a"))}, EXPIRED]
        return await answer(200, "".join(json.dumps(each) + "\n" for each in events))(call)

    proxy.inject(expire_after_an_event, when=is_watch, times=1)
    mirror = await follow()

    await eventually(lambda: len(watches(proxy)) == 2)
    assert mirror.story == ["+a"]


async def test_retry_after_is_honoured(proxy, follow):
    proxy.inject(answer(429, headers={"Retry-After": "1"}), times=1)

    await follow()

    refused, retried = lists(proxy)
    assert retried.received_at - refused.received_at >= 1


@pytest.mark.parametrize(("status", "hint"), [(401, "credentials"), (403, "RBAC")])
async def test_a_refusal_is_logged_and_retried(cluster, proxy, follow, status, hint):
    await cluster.create(note("a"))
    proxy.inject(answer(status), times=2)

    with capture_logs() as logs:
        mirror = await follow()

    assert mirror.story == ["+a"]
    assert hint in logs[0]["event"]
    assert logs[0]["path"].endswith("/configmaps")


async def test_a_refused_watch_stays_silent_until_news_arrives(cluster, proxy, follow):
    refusal = proxy.inject(answer(500), when=is_watch)
    mirror = await follow()
    listed_by, hits = time.monotonic(), refusal.hits
    await eventually(lambda: refusal.hits > hits + 1)
    assert time.monotonic() - listed_by <= mirror.watch.silent_seconds

    refusal.lift()
    created_at = time.monotonic()
    await cluster.create(note("a"))
    await mirror.told(1)
    assert mirror.watch.silent_seconds <= time.monotonic() - created_at


async def test_resync_catches_up_past_a_stuck_stream(cluster, proxy, follow):
    await cluster.create(note("a"))
    proxy.inject(hang, when=is_watch)
    mirror = await follow()
    await cluster.create(note("b"))

    with anyio.fail_after(30):
        await mirror.watch.resync()

    assert mirror.story == ["+a", "+b"]


async def test_resync_does_not_settle_for_a_list_that_began_earlier(cluster, proxy, follow):
    mirror = await follow()
    proxy.inject(hang, when=is_watch)
    stuck = proxy.inject(hang, times=1)
    earlier = cluster.background(mirror.watch.resync())
    await eventually(lambda: stuck.hits)
    await cluster.create(note("a"))

    with anyio.fail_after(30):
        await mirror.watch.resync()
        await earlier

    assert mirror.story == ["+a"]


async def test_resync_does_not_interrupt_a_delivery(cluster, follow):
    mirror = await follow()
    mirror.open = anyio.Event()
    await cluster.create(note("a"))
    await eventually(lambda: mirror.waiting)

    resync = cluster.background(mirror.watch.resync())
    await anyio.wait_all_tasks_blocked()
    mirror.open.set()

    await eventually(resync.done)
    assert mirror.story == ["+a"]


async def test_resync_does_not_wait_for_an_optional_kind_that_is_forbidden(proxy, follow):
    mirror = await follow(optional=True)
    proxy.inject(answer(403))

    with anyio.fail_after(30):
        await mirror.watch.resync()

    assert len(lists(proxy)) == 2


def full_lists(proxy):
    return [call for call in lists(proxy) if call.query["limit"] != "1"]


async def test_a_watch_that_has_reached_a_version_catches_up_without_a_list(cluster, proxy, follow):
    mirror = await follow()
    version = (await cluster.create(note("a")))["metadata"]["resourceVersion"]
    await mirror.told(1)
    assert mirror.watch.changed_version == version

    await mirror.watch.catch_up(version)

    assert len(full_lists(proxy)) == 1


@pytest.mark.parametrize("version", [None, "", "opaque"], ids=["given", "present", "no number"])
async def test_a_stuck_watch_catches_up_by_a_list(cluster, proxy, follow, version):
    proxy.inject(hang, when=is_watch)
    mirror = await follow()
    created = (await cluster.create(note("a")))["metadata"]["resourceVersion"]

    with anyio.fail_after(30):
        await mirror.watch.catch_up(created if version is None else version)

    assert mirror.story == ["+a"]


async def test_a_watch_from_before_a_restore_catches_up_by_a_list(cluster, proxy, follow):
    future = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(2**60)}}}
    proxy.inject(answer(200, json.dumps(future) + "\n"), when=is_watch, times=1)
    proxy.inject(hang, when=is_watch)
    mirror = await follow()
    await eventually(lambda: len(watches(proxy)) == 2)
    assert int(mirror.watch.changed_version) < 2**60
    version = (await cluster.create(note("a")))["metadata"]["resourceVersion"]

    with anyio.fail_after(30):
        await mirror.watch.catch_up(version)

    assert mirror.story == ["+a"]


@pytest.mark.parametrize("refusals", [0, 1])
async def test_only_the_first_list_may_come_from_the_cache(cluster, proxy, follow, refusals):
    version = (await cluster.create(note("a")))["metadata"]["resourceVersion"]
    proxy.inject(answer(504), times=refusals)

    mirror = await follow(not_older_than=version)
    assert mirror.story == ["+a"]
    await mirror.watch.resync()

    first, *later = (call.query.get("resourceVersion") for call in lists(proxy))
    assert (first, later) == (version, [None] * (1 + refusals))


async def test_the_next_page_is_fetched_while_one_is_delivered(cluster, proxy, proxied_client):
    page = {"metadata": {"resourceVersion": "1", "continue": "more"}}
    page["items"] = [{"metadata": {"name": "a", "resourceVersion": "1"}}]
    proxy.inject(answer(200, json.dumps(page)))
    mirror = Mirror(proxied_client, await cluster.path("ConfigMap"))
    mirror.open = anyio.Event()

    cluster.background(mirror.watch.run())

    await eventually(lambda: mirror.waiting and len(lists(proxy)) == 2)


async def test_a_watch_outlasts_a_404_and_ends_only_when_it_is_withdrawn(cluster, proxy, follow):
    group = f"{cluster.namespace}.example.com"
    await cluster.create(definition(group))
    await cluster.create({"apiVersion": f"{group}/v1", "kind": "Widget", "metadata": {"name": "a"}})
    proxy.inject(hang, when=is_watch, times=1)
    mirror = await follow(f"{group}/v1/Widget")

    await cluster.kubectl("delete", "crd", f"widgets.{group}")
    proxy.hang_up()
    await eventually(lambda: len(watches(proxy)) > 3)
    assert (mirror.story, mirror.task.done()) == (["+a"], False)

    await mirror.watch.withdraw()
    await eventually(mirror.task.done)
    assert mirror.story == ["+a", "-a"]
    with anyio.fail_after(30):
        await mirror.watch.resync()


@pytest.mark.parametrize(
    ("group_version", "plural", "expected"),
    [
        ("v1", "pods", Served(has_status=True, api_version="v1")),
        ("coordination.k8s.io/v1", "leases", Served(False, "coordination.k8s.io/v1")),
        ("batch/v1", "widgets", None),
        ("absent.example.com/v1", "widgets", None),
    ],
)
async def test_discovery(cluster, group_version, plural, expected):
    assert await served(cluster.client, group_version, plural) == expected


async def test_discovery_does_not_take_an_outage_for_absence(proxy, proxied_client):
    proxy.inject(answer(503))

    with pytest.raises(ApiError, match="503"):
        await served(proxied_client, "v1", "pods")
