"""The status page in real Chromium, served by the real service."""

import json
import re

import pytest
from playwright.async_api import Error, expect

from muster.sandbox.definitions import queue_definition
from tests.support import claims
from tests.support.browser import open_page
from tests.support.manifests import gang, node, nodes, pod, queue, queued_job, slice_of, sliced_node
from tests.support.outcomes import bound, waiting

MARKUP = "<img src=x onerror=alert(1)>"
SUBMITTER = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
async def page():
    async with open_page() as page:
        yield page


async def colours(locator):
    return await locator.evaluate_all("all => all.map(i => getComputedStyle(i).backgroundColor)")


async def test_it_shows_queues_causes_cards_and_cycles_and_follows_the_cluster(cluster, page):
    definition = queue_definition()
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    red, blue = ({"muster.dev/queue": name} for name in ("red", "blue"))
    traced = red | {"traceparent": f"00-{SUBMITTER}-00f067aa0ba902b7-01"}
    one_block = {"subgroup-size": "3", "subgroup-topology": "kubernetes.io/hostname"}
    on_whole = {"kubernetes.io/hostname": "whole"}
    await cluster.create_all([queue("red", guarantee=2, limit=4), queue("blue", guarantee=1)])
    await cluster.create_all(
        [
            node("whole", gpus=4),
            sliced_node("shared", 1, gb=16),
            *gang(
                "train", [1, 1, 1], settings=one_block, annotations=traced, nodeSelector=on_whole
            ),
            pod("chat", requests=slice_of(4), annotations=blue),
        ]
    )
    cluster.start_kubelet()
    service = await cluster.start_muster()
    await bound(cluster, "train-0", "train-1", "train-2", "chat")
    await cluster.create_all(
        [
            *gang("short", [1], quorum=2, annotations=blue),
            queued_job("batch", "red", pods=3),
            pod("hostile", annotations={"muster.dev/queue": MARKUP}),
        ]
    )
    asked = []
    page.on("request", lambda request: asked.append((request.method, request.url)))
    await page.goto(service.url)
    here = cluster.namespace

    rows = page.locator("#waiting li")
    short, batch, hostile = (
        rows.filter(has_text=f"{here}/{k}") for k in ("short", "batch", "hostile")
    )
    await expect(short).to_contain_text(re.compile("WaitingForMembers.*quorum 2.*1 of the 2"))
    await expect(batch).to_contain_text(re.compile("WaitingForQuota.*red · .*Job.*limit of 4"))
    await expect(hostile.locator(".message")).to_contain_text(MARKUP)
    await expect(page.locator("#figures dd b")).to_have_text(["3.25", "1.75", "1.75", "3"])

    team = page.locator("#queues tr", has_text="red")
    await expect(team.locator("td")).to_have_text(["red", "", "3 / 2", "0", "4", "1"])
    own, borrowed = [(await each.bounding_box())["width"] for each in await team.locator("i").all()]
    assert own == pytest.approx(2 * borrowed, abs=2)

    [red_colour] = await colours(team.locator(".swatch"))
    [blue_colour] = await colours(page.locator("#queues tr", has_text="blue").locator(".swatch"))
    *taken, free = await colours(page.locator(".tile", has_text="whole").locator("i"))
    assert taken == [red_colour] * 3
    assert len({red_colour, blue_colour, free}) == 3
    card = page.locator(".tile", has_text="shared").locator(".card")
    assert await colours(card.locator("i")) == [blue_colour, free]
    part, whole = [(await each.bounding_box())["width"] for each in (card.locator("i").first, card)]
    assert part == pytest.approx(whole / 4, abs=1)

    await page.locator(".tile", has_text="whole").click()
    await page.locator("#node").get_by_text(f"{here}/train-1").click()
    cycle = page.locator("#cycles article").first
    annotations = (await cluster.get("Pod", "train-0"))["metadata"]["annotations"]
    await expect(cycle).to_contain_text(f"trace {annotations['muster.dev/trace-id']}")
    await expect(cycle).to_contain_text(f"submitted in {SUBMITTER}")
    await expect(cycle).to_contain_text(re.compile("bound3 pods.*place.*commit.*train-2 on whole"))
    starts = [(await bar.bounding_box())["x"] for bar in await cycle.locator(".axis i").all()]
    assert starts == sorted(starts) != starts[::-1]

    await expect(page.locator("#outline li").last).to_have_text(
        "ranks 0-2 of train: needs 3 pods; 3 bound, in kubernetes.io/hostname whole"
    )

    await hostile.locator(".id").click()
    await expect(page.locator("#cycles .message").first).to_contain_text(MARKUP)
    await page.goto(f"{service.url}/#gang={MARKUP}&node={MARKUP}&reason={MARKUP}&queue={MARKUP}")
    for panel in ("#gang", "#node", "#filters", "#reasons"):
        await expect(page.locator(panel)).to_contain_text(MARKUP)
    user = pod("user", annotations=blue, **claims.sharing("own"))
    cards = claims.device_nodes(1, 2, MARKUP)
    await cluster.create_all([*cards, *claims.nvidia_classes(), claims.claim("own"), user])
    await page.goto(f"{service.url}/#node=n1")
    await expect(page.locator("#node li")).to_have_text(
        [
            f"{here}/user1 nvidia.com/gpu (claimed)",
            f"gpu-0{MARKUP}{here}/user",
            f"gpu-1{MARKUP}100% free",
        ]
    )
    await expect(page.locator(".tile", has_text="n1").locator(".card i:not(.free)")).to_have_count(
        1
    )
    assert await colours(page.locator(".tile", has_text="n1").locator("i")) == [blue_colour, free]
    assert await page.locator("main img").count() == 0

    await page.goto(f"{service.url}/#/")
    await team.get_by_role("link").click()
    await expect(rows.locator(".id")).to_have_text([f"{here}/batch"])
    await page.get_by_text("in queue red").click()
    await page.locator("#reasons").get_by_text("WaitingForMembers").click()
    await expect(rows.locator(".id")).to_have_text([f"{here}/short"])
    await cluster.force_delete("Pod", "short-0")
    await expect(page.locator("#waiting-count")).to_have_text("Nothing that waits matches.")

    [light] = await colours(page.locator("body"))
    await page.emulate_media(color_scheme="dark")
    assert await colours(page.locator("body")) != [light]
    await page.set_viewport_size({"width": 380, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 380
    assert all(method == "GET" and url.startswith(service.url) for method, url in asked)

    for path in ("/", "/assets/app.js", "/status/overview"):
        assert (await service.get(path, probe=True))[0] == 404
    status, text = await service.get("/status/waiting?limit=many")
    assert (status, "limit" in json.loads(text)["message"]) == (400, True)


async def test_a_standby_names_the_leader_and_then_leads_a_larger_cluster(cluster, page):
    lease = {"holderIdentity": f"{MARKUP}_1", "leaseDurationSeconds": 3600}
    header = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    await cluster.create(header | {"metadata": {"name": "muster"}, "spec": lease})
    tenant = pod("tenant", 8, scheduler="other", nodeName="n1")
    await cluster.create_all([*nodes(120, 8), tenant, *(pod(f"big-{n}", 9) for n in range(30))])
    service = await cluster.start_muster()
    await page.goto(service.url)
    await expect(page.locator("#notice")).to_contain_text(f"The leader is {MARKUP}_1")
    await expect(page.locator("main")).to_be_hidden()

    await cluster.patch("Lease", "muster", {"spec": {"holderIdentity": ""}})
    await waiting(cluster, "big-29", "Unschedulable")
    await page.reload()
    await expect(page.locator("#waiting-count")).to_contain_text("25 of 30 are shown.")
    await page.locator("#waiting-count a").click()
    await expect(page.locator("#waiting li")).to_have_count(30)
    await page.locator("#search").fill("BIG-2")
    await expect(page.locator("#waiting li")).to_have_count(11)

    canvas = page.locator("canvas")
    pixel = await canvas.evaluate("c => [...c.getContext('2d').getImageData(3, 3, 1, 1).data]")
    key = page.locator("#legend .chip", has_text=cluster.namespace).locator(".swatch")
    assert await colours(key) == ["rgb({}, {}, {})".format(*pixel)]
    await canvas.click(position={"x": 3, "y": 3})
    await expect(page.locator("#node")).to_contain_text(re.compile("n1.*0 of 8.*/tenant"))
    await page.locator("#node-filter").fill("n12")
    await expect(page.locator(".tile")).to_have_text(["n12", "n120"])

    # Were the page's own care to fail, the browser would still turn no text into markup.
    unwatched = await page.context.browser.new_page()
    await unwatched.goto(service.url)
    with pytest.raises(Error, match="TrustedHTML"):
        await unwatched.evaluate("document.body.innerHTML = '<b>'")

    service.kill()
    await page.locator("#search").fill("")
    await expect(page.locator("#notice")).to_contain_text("Muster cannot be reached")
