"""The short run: every kind of fault at least once. `make soak` is the long one."""

from tests.chaos import faults
from tests.chaos.run import open_run


async def test_every_rule_holds_under_every_fault(pristine_cluster):
    async with open_run(pristine_cluster, seed=1, hurried=True) as run:
        await run.storm(
            faults.freeze_past_the_lease,
            faults.kill_in_mid_gang,
            faults.api_server_restart,
            until=lambda: all(run.struck[each.__name__] for each in faults.SMALL),
        )
        wrong = await run.rest()
        print(run.struck, run.checker.seen)
        pristine_cluster.programs += (s.program for each in run.replicas for s in each.services)
    assert wrong == []
    assert run.checker.seen["late binds that overcommitted"]
    assert run.checker.seen["evictions"]
