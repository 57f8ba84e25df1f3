"""Leader election against a real API server."""

import time

import anyio
import pytest

from muster.kube.lease import Lease
from tests.support.proxy import answer, hang, lose_answer
from tests.support.waiting import eventually

# No test outlasts this term, so whoever takes over did not do so by waiting it out.
LONG = {"duration_seconds": 600, "renew_deadline_seconds": 400}
SHORT = {"duration_seconds": 4, "renew_deadline_seconds": 3}


@pytest.fixture
def candidate(cluster):
    def candidate(identity, client=cluster.client, term=LONG):
        return Lease(client, cluster.namespace, "muster", identity, retry_seconds=0.1, **term)

    return candidate


async def acquire(lease):
    with anyio.fail_after(60):
        await lease.acquire()


async def spec(cluster):
    return (await cluster.get("Lease", "muster"))["spec"]


def is_write(call):
    return call.method != "GET"


async def test_one_of_many_wins(cluster, candidate):
    leases = {name: candidate(name) for name in "abcde"}

    for lease in leases.values():
        cluster.background(lease.acquire())

    await eventually(lambda: all(lease.holder for lease in leases.values()))
    winner = (await spec(cluster))["holderIdentity"]
    assert [name for name, lease in leases.items() if lease.held] == [winner]
    assert {lease.holder for lease in leases.values()} == {winner}


async def test_renewals_keep_the_term_and_other_peoples_labels(
    cluster, proxy, proxied_client, candidate
):
    leader = candidate("leader", proxied_client)
    await acquire(leader)
    first = await cluster.patch("Lease", "muster", {"metadata": {"labels": {"team": "ml"}}})

    cluster.background(leader.keep())

    await eventually(lambda: sum(map(is_write, proxy.calls)) > 3)
    now = await cluster.get("Lease", "muster")
    assert now["metadata"]["labels"] == {"team": "ml"}
    assert now["spec"].pop("renewTime") > first["spec"].pop("renewTime")
    assert now["spec"] == first["spec"]


async def test_a_release_hands_over_without_waiting_for_expiry(cluster, candidate):
    leader, standby = candidate("leader"), candidate("standby")
    await acquire(leader)
    cluster.background(standby.acquire())
    await eventually(lambda: standby.holder == "leader")

    with anyio.CancelScope() as shutdown:
        shutdown.cancel()
        await leader.release()

    assert not leader.held
    await eventually(lambda: standby.held)
    assert (leader.epoch, standby.epoch) == (0, 1)


async def test_a_standby_releases_nothing(cluster, candidate):
    await acquire(candidate("leader"))

    await candidate("standby").release()

    assert (await spec(cluster))["holderIdentity"] == "leader"


@pytest.mark.parametrize("fault", [hang, answer(500)], ids=["hang", "500"])
async def test_a_cut_off_leader_stops_first_and_can_lead_again(
    cluster, proxy, proxied_client, candidate, fault
):
    leader, standby = candidate("leader", proxied_client, SHORT), candidate("standby")
    await acquire(leader)
    keeping = cluster.background(leader.keep())

    outage = proxy.inject(fault)
    await acquire(standby)

    assert not leader.held
    await eventually(keeping.done)
    await leader.release()

    outage.lift()
    await standby.release()
    await acquire(leader)
    assert (leader.held, leader.epoch) == (True, 2)


async def test_a_lost_answer_does_not_end_the_term(cluster, proxy, proxied_client, candidate):
    leader = candidate("leader", proxied_client)
    proxy.inject(lose_answer, when=is_write, times=4)

    await acquire(leader)
    proxy.inject(lose_answer, when=is_write, times=4)
    writes = sum(map(is_write, proxy.calls))
    cluster.background(leader.keep())

    await eventually(lambda: sum(map(is_write, proxy.calls)) > writes + 5)
    assert (leader.held, leader.epoch) == (True, 0)


async def test_a_renewal_that_is_confirmed_after_the_deadline_ends_the_term(cluster, candidate):
    class Stalling:
        """The process stalls just as the answer to a renewal comes in."""

        async def request(self, method, *args, **options):
            reply = await cluster.client.request(method, *args, **options)
            while method == "PUT" and leader.held:
                time.sleep(0.01)  # noqa: ASYNC251
            return reply

    leader = candidate("leader", Stalling(), SHORT)
    await acquire(leader)

    with anyio.fail_after(60):
        await leader.keep()

    assert not leader.held
    await acquire(leader)
    assert leader.epoch == 1


@pytest.mark.parametrize("usurper", ["someone", ""])
async def test_a_leader_stops_on_seeing_that_it_was_replaced(cluster, candidate, usurper):
    leader = candidate("leader")
    await acquire(leader)

    await cluster.patch("Lease", "muster", {"spec": {"holderIdentity": usurper}})
    with anyio.fail_after(60):
        await leader.keep()

    assert (leader.held, leader.holder) == (False, usurper or None)


async def test_the_holders_clock_is_not_trusted(cluster, proxy, proxied_client, candidate):
    await acquire(candidate("leader"))
    await cluster.patch("Lease", "muster", {"spec": {"renewTime": "2001-01-01T00:00:00.000000Z"}})
    standby = candidate("standby", proxied_client)

    cluster.background(standby.acquire())

    await eventually(lambda: len(proxy.calls) > 3)
    assert not any(map(is_write, proxy.calls))


async def test_deleting_the_lease_does_not_make_two_leaders(
    cluster, proxy, proxied_client, candidate
):
    leader, standby = candidate("leader"), candidate("standby", proxied_client)
    await acquire(leader)
    trying = cluster.background(standby.acquire())
    await eventually(lambda: standby.holder)

    await cluster.delete("Lease", "muster")
    looks = len(proxy.calls)
    await eventually(lambda: len(proxy.calls) > looks + 3)
    cluster.background(leader.keep())

    restored = await eventually(lambda: cluster.get("Lease", "muster"))
    assert restored["spec"]["holderIdentity"] == "leader"
    assert (leader.held, standby.held) == (True, False)
    trying.cancel()  # Its client is closed before the cluster ends its tasks.
