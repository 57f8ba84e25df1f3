"""Picks the recorded evictions that are a target's own, and not a namesake's."""

from muster.cli.explain.evictions import kinds_named
from muster.cli.explain.target import Kind, Target, controllers_of
from muster.kube.wire.evictions import EvictionRecord
from muster.model.catalog import Job
from muster.state.views import Views


def evictions_of(
    target: Target, records: list[EvictionRecord], views: Views
) -> list[EvictionRecord]:
    """The name alone is not enough, since a new object may have taken it."""
    name, pod = target.name, target.pods[0] if target.kind == Kind.POD and target.pods else None
    uids = _lineage(target, views)

    def concerns(record: EvictionRecord) -> bool:
        named = target.kind in kinds_named(record, name)
        if pod and named and pod.terminating and pod.created <= record.at:
            return True
        if pod and not named:  # It may have come in the place of the pods that went.
            named = record.gang == pod.membership.name if pod.membership else bool(pod.job_key)
        elif target.kind == Kind.POD_GROUP:
            named |= record.gang == name
        related = not uids.isdisjoint((record.run, *(owner.uid for owner in record.owners)))
        return named and (related or (target.only_recorded and not uids))

    return list(filter(concerns, records))


def _lineage(target: Target, views: Views) -> set[str]:
    """The UIDs and runs that the target shares with its evicted pods, and a namesake does not."""
    uids = {each.uid for each in (target.source, target.owner) if each}
    if isinstance(target.source, Job) and target.source.parent:
        uids.add(target.source.parent.uid)  # A JobSet makes its Jobs anew when it restarts.
    for pod in target.pods:
        above = controllers_of(pod, views)
        plain = target.kind == Kind.POD and not pod.membership
        uids.update(owner.uid for owner in (above[:1] if plain else above))
        if pod.placement and target.kind in (Kind.GANG, Kind.POD):
            uids.add(pod.placement.run)
    if target.only_recorded:  # The caller may not list its kind, but its Jobs name it.
        parents = filter(None, (job.parent for job in views.catalog.of(Job).values()))
        uids.update(p.uid for p in parents if (p.kind, p.name) == (target.kind, target.name))
    return uids - {""}
