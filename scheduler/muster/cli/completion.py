"""Shell completion for the NAME of `muster explain`. Any failure yields no completions."""

import re
from contextlib import suppress
from pathlib import Path

import typer

from muster.model.errors import InputError

_TIMEOUT_SECONDS = 3
# A gang's name comes from an annotation, and a shell must not be handed just any text.
_SAFE = re.compile(r"[-A-Za-z0-9_.]+")


def explainable_names(ctx: typer.Context, incomplete: str) -> list[str]:
    """What waits, the gangs that run, and what was evicted."""
    import anyio

    from muster.cli.explain.evictions import read_evictions
    from muster.kube.reading import kind_named, open_reader
    from muster.model.catalog import Job
    from muster.state.events import EntryUpdated

    kubeconfig, context = ctx.params.get("kubeconfig"), ctx.params.get("context")
    names: set[str] = set()

    async def read() -> None:
        with anyio.move_on_after(_TIMEOUT_SECONDS):
            async with open_reader(kubeconfig and Path(kubeconfig), context) as reader:
                namespace = ctx.params.get("namespace") or reader.namespace
                for pod in await reader.pods(namespace):
                    names.update(() if pod.node else (pod.name, pod.gang_key.name))
                    names.update([pod.gang_key.name] if pod.membership and not pod.finished else ())
                for event in await reader.events(kind_named("Job"), namespace):
                    match event:
                        case EntryUpdated(Job(key, workload=queued)) if queued and queued.waits:
                            names.add(key.partition("/")[2])
                for record in await read_evictions(reader, namespace):
                    names.update(each.name for each in record.owners if each.kind == "Job")
                    names.update([record.gang], (each.name for each in record.pods))

    with suppress(InputError):
        anyio.run(read)
    return sorted(name for name in names if name.startswith(incomplete) and _SAFE.fullmatch(name))
