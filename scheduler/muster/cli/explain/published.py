"""The place and the expected start that the leader has published, for a caller who cannot plan."""

import math
import time

from muster.cli.explain.report import Explanation, Start
from muster.cli.explain.target import Target
from muster.cli.terminal import short_duration
from muster.kube.reading import ForbiddenError, Reader
from muster.kube.tenant_status import read_section
from muster.kube.wire.pending import SECTION, read_lists
from muster.model.pods import Pod
from muster.model.wire import timestamp
from muster.simulator.advice.position import Place


async def add_published(
    reader: Reader, answer: Explanation, target: Target, known: list[Pod], *, is_tenant: bool
) -> None:
    """The `known` pods are each in their gang. A tenant may read only its own namespace."""
    try:
        texts = await read_section(reader, target.namespace, SECTION)
    except ForbiddenError:
        return
    gangs, notes = {pod.gang_key for pod in target.unbound}, list[str]()
    uids = {pod.uid for pod in known if pod.gang_key in gangs}
    uids |= {each.uid for each in (target.source, target.owner) if each}
    lists = read_lists(target.namespace, texts, notes)
    own = [(each, found.at) for found in lists for each in found.waiting if each.uid in uids]
    if not own:
        answer.notes += (f"Its place is unknown: {note}." for note in notes)
        return
    waiting, at = min(own, key=lambda each: each[0].position or math.inf)
    answer.published_at, now = timestamp(at), time.time()
    if waiting.position:
        answer.place = Place(waiting.queue, waiting.position, waiting.length, [])
    if start := waiting.start_after(now):
        answer.expected_start = Start(math.ceil(start - now), timestamp(start), [])
    if not (answer.reason or answer.reported):
        answer.reason = waiting.reason
    if is_tenant:  # It has its answer, so need not hear of each right that it lacks.
        reader.gaps[:] = [each for each in reader.gaps if not each.startswith("you may not")]
        answer.notes = ["Changes are suggested only to those who may read the whole cluster."]
    age = short_duration(max(now - at, 0))
    answer.notes.insert(0, f"Muster published this {age} ago, and does so again when it changes.")
