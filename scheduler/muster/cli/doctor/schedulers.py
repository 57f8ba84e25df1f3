"""Says which schedulers run, and what is wrong with their configs."""

from collections.abc import AsyncIterator

from muster.cli.doctor.findings import Finding, Status
from muster.cli.scheduler_name import scheduler_name_problem
from muster.framework import Framework
from muster.framework.config import Config
from muster.framework.policies import FAIR_SHARE, policy_warnings
from muster.kube import kinds
from muster.kube.reading import Reader
from muster.kube.schedulers import Schedulers
from muster.model.errors import InputError, listed
from muster.model.scheduler_names import MUSTER


async def check_leaders(schedulers: Schedulers) -> AsyncIterator[Finding]:
    if schedulers.blind_spot:
        yield Finding(Status.UNKNOWN, f"Not checked: {schedulers.blind_spot}.")
    elif not schedulers.found and (
        absent := scheduler_name_problem(MUSTER, schedulers, answered=False)
    ):
        yield Finding(Status.FAILED, absent.message)
    any_runs = any(each.running for each in schedulers.found)
    for each in schedulers.current:
        names = ", ".join(each.published.scheduler_names)
        if each.running:
            status, state = Status.OK, f"answers to {names}"
        elif each.running is None:
            status, state = Status.UNKNOWN, "may or may not be running"
        else:
            status, state = Status.WARNING if any_runs else Status.FAILED, "is not running"
        yield Finding(status, f"Muster ({each}) {state}: {each.evidence}.", [str(each)])
    for name in sorted(schedulers.names):
        rivals = [str(each) for each in schedulers.answering_to(name) if each.running]
        if len(rivals) > 1:
            message = f"{listed(rivals)} all answer to {name}, and would overfill nodes."
            yield Finding(Status.FAILED, message, rivals)


async def check_configs(reader: Reader, schedulers: Schedulers) -> AsyncIterator[Finding]:
    """Repeats what each scheduler has logged about its config."""
    for each in schedulers.current:
        if refusal := each.published.config_refusal:
            message = f"Muster ({each}) has refused its config, and uses the last good one"
            yield Finding(Status.FAILED, f"{message}: {refusal}", [str(each)])
        missing, has_queues = each.published.missing_policies, False
        try:
            if missing is None:
                missing = Framework(Config.parse(each.published.config)).missing_policies
            has_queues = FAIR_SHARE in missing and bool(await reader.events(kinds.QUEUE))
        except InputError as error:
            yield Finding(Status.UNKNOWN, f"Muster ({each}): not checked: {error}.", [str(each)])
        for warning in policy_warnings(missing or (), has_queues=has_queues):
            yield Finding(Status.WARNING, f"Muster ({each}): {warning}", [str(each)])
