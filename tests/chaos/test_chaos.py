"""The short run: every kind of fault at least once. `make soak` is the long one."""

from tests.chaos import faults
from tests.chaos.run import open_run


async def freeze_and_restart_the_api_server(run):
    # On a starved machine the Lease can change hands before the freeze, which spoils its staging.
    for _ in range(3):
        await faults.freeze_past_the_lease(run, meanwhile=faults.api_server_restart)
        await run.observe()
        if run.checker.seen["late binds that overcommitted"]:
            return


async def move_a_service(run):
    # A fault can delete one of its pods, or outlast the hold.
    for _ in range(4):
        await faults.scatter(run)
        if run.checker.seen["moves that kept their place"]:
            return


async def test_every_rule_holds_under_every_fault_but_not_with_a_planted_bug(pristine_cluster):
    async with open_run(pristine_cluster, seed=1, hurried=True) as run:
        seen, violations = run.checker.seen, run.checker.violations

        def all_has_happened():
            return seen["evictions"] and all(run.struck[each.__name__] for each in faults.SMALL)

        upheavals = move_a_service, freeze_and_restart_the_api_server, faults.kill_in_mid_gang
        await run.storm(*upheavals, until=all_has_happened)
        assert await run.rest() == []
        assert seen["late binds that overcommitted"]
        assert seen["binds with claims"]
        assert seen["claims of waiting pods cleared"]
        assert seen["moves"]
        assert seen["moves that kept their place"]

        for replica in run.replicas:
            replica.service.kill()
        await run.shorten_lease(*run.replicas)
        run.replicas[0].planted = "overrates_nodes"
        await run.restart(run.replicas[0])
        await run.storm(lanes=0, until=lambda: violations)
        assert violations[0].startswith("room: ")
