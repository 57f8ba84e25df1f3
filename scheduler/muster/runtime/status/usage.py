"""The meter's history as the page's chart: each team's mean GPUs in use, in equal columns."""

from collections import defaultdict
from typing import Annotated, Literal

from msgspec import Meta, Struct

from muster.model.usage import DAY, HOUR, MINUTE, OTHER, Usage, summed
from muster.runtime.pace import Pace
from muster.runtime.status.views import View
from muster.state.views import Views

_COLUMNS = 60
_MOST_TEAMS = 8


class Chart(Struct, frozen=True):
    seconds: Annotated[int, Meta(ge=MINUTE, le=400 * DAY)] = DAY
    by: Literal["queue", "namespace"] = "queue"
    queue: str = ""
    namespace: str = ""


async def usage(views: Views, chart: Chart, now: float) -> View:
    history, pace = views.meter.history(now), Pace()
    start = min(max(history.start, history.end - chart.seconds), history.end - 1)
    width = (history.end - start) / _COLUMNS
    queues = set(views.accounts.tree.subtree(chart.queue))
    totals: dict[str, Usage] = defaultdict(Usage)
    spans: list[tuple[int, int, dict[str, float]]] = []  # With each team's mean GPUs.
    for bucket in history.since(start).buckets:
        share, means = bucket.share_since(start), defaultdict[str, float](float)
        async for rows in pace.batches(bucket.rows.items()):
            for key, row in rows:
                in_queue = not chart.queue or key.queue in queues
                if in_queue and chart.namespace in ("", key.namespace):
                    team = getattr(key, chart.by)
                    totals[team] += Usage(
                        share * row.used, share * row.borrowed, share * row.lost, share * row.held
                    )
                    means[team] += row.used / max(bucket.end - bucket.start, 1)
        spans.append((max(bucket.start, start), bucket.end, means))

    largest = sorted(totals, key=lambda team: -totals[team].used)[:_MOST_TEAMS]
    shown = {team: team if team in largest else OTHER for team in totals}
    totals = summed((shown[team], row) for team, row in totals.items())
    columns = {team: [0.0] * _COLUMNS for team in totals}
    for first, last, by_team in spans:
        left, right = (first - start) / width, (last - start) / width
        for team, mean in summed((shown[k], v) for k, v in by_team.items()).items():
            for at in range(int(left), min(int(right) + 1, _COLUMNS)):
                columns[team][at] += mean * (min(right, at + 1) - max(left, at))
        await pace.give_way()
    order = sorted(totals, key=lambda team: (team == OTHER, -totals[team].used))
    teams = [_team(team, totals[team], columns[team]) for team in order]
    return {"start": start, "end": history.end, "by": chart.by, "teams": teams}


def _team(name: str, total: Usage, gpus: list[float]) -> View:
    hours = {each: getattr(total, each) / HOUR for each in ("used", "borrowed", "lost", "held")}
    return {"name": name, "gpus": [round(each, 3) for each in gpus], "hours": hours}
