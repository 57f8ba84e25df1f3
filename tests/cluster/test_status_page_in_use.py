"""The status page of a busy cluster, in real Chromium. The tests share a browser and a scene."""

import json
import os
import re
import signal
from types import SimpleNamespace

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.support import busy_cluster
from tests.support.api import ALL_NAMESPACES, Api
from tests.support.browser import open_page
from tests.support.busy_cluster import card_uuid
from tests.support.cluster import open_cluster
from tests.support.gangs import condition_of
from tests.support.manifests import gang
from tests.support.proxy import hang, open_proxy
from tests.support.waiting import eventually_passes

pytestmark = pytest.mark.asyncio(loop_scope="module")

BACKLOG = 300
WAITING = BACKLOG + 4
NONE = "\N{EN DASH}"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def scene(plane):
    async with (
        open_page() as page,
        open_cluster(plane) as cluster,
        open_proxy(plane, cluster.kubeconfig) as proxy,
    ):
        await busy_cluster.prepare(cluster, backlog=BACKLOG)
        cluster.start_kubelet()
        config = plane.workspace.directory / "status-page.yaml"
        config.write_text("{}")
        service = await cluster.start_muster("--config", config, kubeconfig=proxy.kubeconfig)
        await busy_cluster.submit(cluster, backlog=BACKLOG)
        yield SimpleNamespace(
            page=page, cluster=cluster, proxy=proxy, service=service, config=config
        )


async def visit(scene, choices="/"):
    """As in a new tab: with nothing but the address."""
    await scene.page.goto("about:blank")
    await scene.page.goto(f"{scene.service.url}/#{choices}")
    await expect(scene.page.locator("main")).to_be_visible()
    return scene.page


def ids(page, panel):
    return page.locator(f"#{panel} > li > .line > .id")


async def cells(rows):
    return await rows.evaluate_all("all => all.map(r => [...r.cells].map(c => c.textContent))")


async def expect_every_members_node_and_card(scene):
    page = await visit(scene, "gang=vision/pretrain")
    await expect(page.locator("#members tbody tr")).to_have_count(16)
    pods = {e["metadata"]["name"]: e for e in await scene.cluster.list("Pod", namespace="vision")}
    expected = []
    for name in (f"pretrain-{rank}" for rank in range(16)):
        node = pods[name]["spec"]["nodeName"]
        uuid = pods[name]["metadata"]["annotations"]["muster.dev/gpu"]
        index = [card_uuid(node, at) for at in range(8)].index(uuid)
        expected.append([name, node, f"1 nvidia.com/gpucard {index} {uuid}"])
    shown = await cells(page.locator("#members tbody tr"))
    assert [[name, node, cards] for name, _, node, cards in shown] == expected


async def test_an_eviction_says_who_took_the_room_and_why(scene):
    page = await visit(scene)
    await page.locator("#search").fill("grid")
    row = page.locator("#evictions > li")
    await expect(row).to_contain_text(
        re.compile(
            "lab/sweepGuarantee.*2 pods.*which the gang speech/tts of the queue speech took back "
            "within its guarantee.From h100-., h100-."
        )
    )
    await ids(page, "evictions").click()
    await expect(page.locator("#gang")).to_contain_text("Nothing of this name waits or runs now.")
    await expect(page.locator("#cycles .decision").first).to_contain_text("evicted for speech/tts")
    await page.locator("#losses").get_by_role("link", name="speech/tts").click()
    await expect(page.locator("#gang h2")).to_have_text("speech/tts")
    await expect(page.locator("#losses")).to_contain_text("lab/sweep")
    await expect(page.locator("#cycles .decision").first).to_contain_text(
        re.compile("turn: queue speech.*tts-0.* on h100-.*victim lab/sweep of queue default")
    )


async def test_a_running_gang_shows_every_members_node_and_card(scene):
    await expect_every_members_node_and_card(scene)
    members = scene.page.locator("#members .scroll")
    assert await members.evaluate("e => e.scrollHeight <= e.clientHeight")


async def test_a_link_to_one_of_300_gangs_opens_with_it_in_view(scene):
    page = await visit(scene)
    await page.locator("#search").fill("trial2")
    await expect(page.locator("#waiting-total")).to_have_text("100")
    await page.locator("#waiting-count").get_by_text("Show more").click()
    await ids(page, "waiting").get_by_text("speech/trial287").click()
    address = page.url.partition("#")[2]
    for choices in (address, "gang=speech/trial287"):
        await visit(scene, choices)
        await expect(page.locator("#search")).to_have_value("trial2" * (choices == address))
        await expect(page.locator("#gang h2")).to_have_text("speech/trial287")
        await expect(page.locator("#gang h2")).to_be_in_viewport()
        await expect(ids(page, "waiting").get_by_text("speech/trial287")).to_be_in_viewport()


async def test_a_row_its_waterfall_and_its_pod_give_one_reason(scene):
    page = await visit(scene, "all=1&gang=speech/trial299")

    async def agree():
        rows = await page.locator("#waiting > li").evaluate_all(
            "all => all.map(li => ['.id', '.badge'].map(s => li.querySelector(s).textContent))"
        )
        reasons = {name: reason for name, reason in rows if name != "vision/ablate"}
        told = {}
        for pod in await scene.cluster.list("Pod", namespace=ALL_NAMESPACES):
            metadata = pod["metadata"]
            name = metadata.get("annotations", {}).get("muster.dev/pod-group", metadata["name"])
            if "nodeName" not in pod["spec"]:
                reason = condition_of(pod, "PodScheduled").get("reason")
                told[f"{metadata['namespace']}/{name}"] = reason
        assert reasons == told
        for name, reason in reasons.items():
            cycles = json.loads((await scene.service.get(f"/traces/{name}"))[1])
            assert cycles[-1]["reason"] == reason, name
        return list(reasons.values())

    await expect(page.locator("#waiting > li")).to_have_count(WAITING)
    reasons = await eventually_passes(agree)
    assert (reasons.count("WaitingForQuota"), reasons.count("Unschedulable")) == (100, 201)
    await expect(page.locator("#cycles .message").first).to_contain_text("WaitingForQuota: ")
    await visit(scene, "gang=vision/ablate")  # A suspended Job has no cycle.
    await expect(page.locator("#cycles .message")).to_contain_text("WaitingForQuota: ")


async def test_a_search_finds_the_gang_of_a_pod_or_a_job(scene):
    page = await visit(scene)
    for text, panel, found in [
        ("trial287-0", "waiting", "speech/trial287"),
        ("Teacher", "waiting", "vision/distil"),
        ("ablate", "waiting", "vision/ablate"),
        ("vision/pretrain-11", "running", "vision/pretrain"),
        ("voices", "running", "speech/tts"),
        ("sweep-1", "evictions", "lab/sweep"),
    ]:
        await page.locator("#search").fill(text)
        await expect(page.locator(".rows > li > .line > .id")).to_have_text([found])
        await expect(ids(page, panel)).to_have_text([found])


async def test_failing_nodes_and_cards_are_not_free_and_every_panel_agrees(scene):
    page = await visit(scene, "node=shared-1")
    await expect(page.locator("#figures dd")).to_have_text(
        [
            "25.2549% of 52, on 7 nodes",
            "1.758 held, 17 unavailable",
            "1.75at most 1 free on a node",
            f"{WAITING}with {BACKLOG + 4} pending pods",
        ]
    )
    table = {row[0]: row[2:] for row in await cells(page.locator("#queues tr"))}
    assert table == {
        "default": ["0", "0", NONE, "0"],
        "research": ["24 / 24", "8", NONE, str(BACKLOG + 3)],
        "speech": ["8 / 8", "0", "208", str(BACKLOG)],
        "vision": ["16 / 12", "0", "20", "2"],
        "serving": ["0.25 / 2", "0", NONE, "0"],
        "no such queue": ["0", "0", NONE, "1"],
        "other schedulers": ["1", "0", NONE, "0"],
    }
    await expect(page.locator("#legend .chip")).to_have_text(
        ["vision16", "speech8", "other schedulers1", "serving0.25", "research itself0 + 8 held"]
    )
    await expect(page.locator("#waiting-total")).to_have_text(str(WAITING))
    assert sum(map(int, await page.locator("#reasons b").all_text_contents())) == WAITING
    for name, outage in (("h100-3", "NotReady"), ("h100-4", "cordoned")):
        await expect(page.locator(".tile", has_text=name)).to_have_text(name + outage)
        assert await page.locator(".tile", has_text=name).locator(".free").count() == 0
    uses = ["serving/chat · 75% free", "lab/notebook", "100% free", "Unhealthyunavailable"]
    await expect(page.locator("#node .devices li")).to_have_text(
        [
            f"card {at}NVIDIA H100 80GB HBM3{use}{card_uuid('shared-1', at)}"
            for at, use in enumerate(uses)
        ]
    )


@pytest.mark.parametrize("link", ["#queues", "#legend", "by=namespace", "team=vision"])
async def test_a_teams_link_lists_its_work_though_no_pod_names_its_queue(scene, link):
    page = await visit(scene, "/" if link.startswith("#") else link)
    if link != "team=vision":
        await (
            page.locator(link if link.startswith("#") else "#legend").get_by_text("vision").click()
        )
        await visit(scene, page.url.partition("#")[2])
    await expect(ids(page, "waiting")).to_have_text(["vision/ablate", "vision/distil"])
    await expect(ids(page, "running")).to_have_text(["vision/pretrain"])
    await expect(page.locator("#reasons b")).to_have_text(["1", "1"])
    await expect(page.locator("#evictions-count")).to_have_text("No eviction matches.")
    await expect(page.locator("#usage tbody .team")).to_have_text(["vision"])


async def test_the_chart_stacks_each_queues_gpus_in_its_colour(scene):
    page = await visit(scene)
    chart = page.get_by_role("img", name="GPUs in use by queue")
    await expect(chart.locator("g")).to_have_count(60)
    await expect(chart.locator("title").last).to_contain_text(re.compile("GPUs.*vision: ", re.S))
    parts = await chart.locator("g:last-child rect").evaluate_all(
        "all => all.map(r => [getComputedStyle(r).fill, r.y.baseVal.value, r.height.baseVal.value])"
    )
    key = page.locator("#queues tr", has_text="vision").locator(".swatch")
    assert parts[0][0] == await key.evaluate("s => getComputedStyle(s).backgroundColor")
    assert 0 < parts[1][2] < parts[0][2] <= 16
    assert parts[1][1] + parts[1][2] == pytest.approx(parts[0][1])
    await expect(page.locator("#usage tbody .team").first).to_have_text("vision")


async def test_a_refresh_keeps_focus_scroll_selection_and_open_details(scene):
    page = await visit(scene, "queue=speech&gang=speech/trial020")
    await page.locator("#cycles summary").first.click()
    await ids(page, "waiting").get_by_text("speech/trial011").focus()
    for _ in range(2):
        await page.keyboard.press("Tab")
    message = page.locator("#waiting > li", has_text="trial013").locator(".message")
    await message.evaluate("p => getSelection().selectAllChildren(p)")
    held = """() => [
        document.activeElement.textContent, String(getSelection()),
        document.querySelector('#cycles details').open, scrollY,
        document.activeElement.getBoundingClientRect().top,
    ]"""
    before = await page.evaluate(held)
    assert before[:3] == ["speech/trial012", await message.text_content(), False]

    speech = Api(scene.cluster.client, "speech")
    await speech.force_delete("Pod", "trial000-0")
    await expect(ids(page, "waiting").first).to_have_text("speech/trial001")
    assert await page.evaluate(held) == [*before[:-1], pytest.approx(before[-1], abs=1)]
    await speech.force_delete("Pod", "trial012-0")
    await expect(page.locator(":focus")).to_have_text("speech/trial013")
    for name in ("trial000", "trial012"):
        await speech.create_all(gang(name, [1], **busy_cluster.on("on-order")))


async def test_a_node_shows_its_maintenance_window_before_and_during_it(scene):
    async def annotate(window):
        patch = {"metadata": {"annotations": {"muster.dev/maintenance": window}}}
        await scene.cluster.patch("Node", "shared-1", patch)

    await annotate("2998-06-15T12:00:00Z/2999-01-01T00:00:00Z")
    page = await visit(scene, "node=shared-1")
    await expect(page.locator(".tile", has_text="shared-1")).to_contain_text("out 06-1")
    await expect(page.locator("#node")).to_contain_text("window from 2998-06-15T12:00:00Z")
    await annotate("2020-01-01T00:00:00Z/2999-01-01T00:00:00Z")
    await page.locator("#node-filter").fill("maintenance")
    await expect(page.locator(".tile")).to_have_text(["shared-1maintenance"])
    await expect(page.locator("#figures dd").nth(1)).to_have_text("08 held, 18.75 unavailable")
    await annotate(None)
    await expect(page.locator("#tiles")).to_have_text("No node matches.")


async def test_nothing_sticks_out_of_a_narrow_window(scene):
    page = await visit(scene, "gang=vision/pretrain&node=shared-1")
    await expect(page.locator("#usage svg")).to_be_visible()
    overflowing = {}
    for width in (320, 360, 600, 1000, 1280):
        await page.set_viewport_size({"width": width, "height": 800})
        overflowing[width] = await page.locator("html, section, .scroll, dl div, .id").evaluate_all(
            "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
        )
    assert not any(overflowing.values()), overflowing


async def test_a_refused_config_gives_notice_with_its_cause(scene):
    scene.config.write_text("'<b>': 1")
    page = await visit(scene)
    await expect(page.locator("#refusal")).to_have_text(re.compile("refused its config.*<b>"))


async def test_a_hung_api_server_and_a_frozen_leader_give_notice_and_the_next_leader_goes_on(scene):
    page, leader = await visit(scene), scene.service
    standby = await scene.cluster.start_muster(kubeconfig=scene.proxy.kubeconfig)
    other = await page.context.browser.new_page()
    await other.goto(standby.url)
    await expect(other.locator("#notice")).to_contain_text("This replica stands by.")

    rule = scene.proxy.inject(hang)
    scene.proxy.silence()
    silent = r"^The API server has not answered this replica for \d+ s\. "
    stale = r"The data below is stale: it is \d+ s old\."
    # The Lease still names the first replica, which is all that a single one would see.
    await expect(page.locator("#notice")).to_have_text(re.compile(f"{silent}{stale} It schedules"))
    await expect(other.locator("#notice")).to_have_text(re.compile(f"{silent}Its data is stale"))
    await expect(ids(page, "running").first).to_have_text("vision/pretrain")
    assert json.loads((await leader.get("/status/overview"))[1])["leader"] is None

    os.kill(leader.pid, signal.SIGSTOP)
    scene.service = standby
    rule.lift()
    scene.proxy.hang_up()
    frozen = re.compile(rf"^Muster has not answered for \d+ s\. {stale}")
    await expect(page.locator("#notice")).to_have_text(frozen)
    leader.kill()
    await expect(page.locator("#notice")).to_have_text(re.compile(f"cannot be reached.*{stale}"))

    await expect(other.locator("#notice")).to_be_hidden()
    await expect(other.locator("#evictions > li")).to_contain_text(
        re.compile("lab/sweepGuarantee.*a gang of the queue speech.*As recorded in its namespace")
    )
    await other.close()
    await expect_every_members_node_and_card(scene)
    await expect(page.locator("#usage tbody .team").first).to_have_text("vision")
