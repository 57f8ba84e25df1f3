"""The end of a live demo: what is left of an eviction, and what each queue has used."""

import time
from contextlib import suppress

from muster.cli.demo import queues
from muster.cli.demo.scenario import DemoCluster, say
from muster.cli.explain.diagnosis import diagnose
from muster.cli.options import DEFAULT_TIMEOUT_SECONDS
from muster.cli.usage.report import parse_since, read_report
from muster.model.errors import InputError


async def show(cluster: DemoCluster) -> None:
    reader, victim = cluster.reader, (await queues.evicted(cluster))[0]

    async def explained() -> bool:
        with suppress(InputError):  # Until the record is written, nothing has that name.
            answer = await diagnose(reader, victim, None, None, DEFAULT_TIMEOUT_SECONDS)
            answer.print_tables()
            return True
        return False

    async def counted() -> bool:
        with suppress(InputError):  # Nothing may be stored yet.
            report = await read_report(reader, None, parse_since("1d", time.time()), "queue", None)
            if {row.name for row in report.rows if row.used_gpu_hours} >= set(queues.TEAMS):
                report.print_tables()
                return True
        return False

    say(f"The evicted pods are gone, but not forgotten. This is `muster explain {victim}`:")
    await cluster.wait_until(explained)
    say("And this is what each queue has used so far, from `muster usage`:")
    await cluster.wait_until(counted)
