"""States a cycle's decision as the attributes and events of its spans."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from muster.model.decisions import Choice, Contest, Decision, Evicted, Turn
from muster.runtime.traces.lines import choice_lines, turn_lines, victim_line
from muster.runtime.traces.record import clipped

Attributes: TypeAlias = dict[str, str | bool | int | float | Sequence[str] | Sequence[float]]


def decision_attributes(decision: Decision) -> Attributes:
    attributes: Attributes = {
        "muster.action": decision.action,
        "muster.room": decision.room,
        "muster.placed": decision.placed,
        "muster.victims": decision.victim_gangs,
    }
    if turn := decision.turn:
        attributes |= {"muster.queue": turn.queue, "muster.priority": turn.priority}
    return _stated(attributes)


def decision_events(decision: Decision) -> Iterator[tuple[str, Attributes]]:
    if decision.turn:
        yield "turn", _turn(decision.turn)
    for choice in decision.choices:
        yield "placement" if choice.node else "no place", _choice(choice)
    for victim in decision.victims:
        yield "victim", victim_attributes(victim) | _explanation([victim_line(victim)])


def victim_attributes(victim: Evicted) -> Attributes:
    return _stated(
        {
            "muster.gang": victim.gang,
            "k8s.namespace.name": victim.gang.partition("/")[0],
            "muster.queue": victim.queue,
            "muster.victim.pods": victim.pods,
            "muster.victim.nodes": victim.nodes,
            "muster.victim.grounds": victim.grounds,
            "muster.victim.figures": victim.figures,
        }
    )


def _turn(turn: Turn) -> Attributes:
    attributes: Attributes = {
        **_explanation(turn_lines(turn)),
        "muster.turn.urgency": turn.urgency,
        "muster.turn.guaranteed": turn.guaranteed,
        "muster.turn.trigger": turn.trigger,
    }
    for at, rival in enumerate(turn.rivals):
        attributes |= {
            f"muster.turn.next.{at}.gang": rival.gang,
            f"muster.turn.next.{at}.queue": rival.queue,
            f"muster.turn.next.{at}.by": rival.by,
            f"muster.turn.next.{at}.figures": rival.figures,
        }
    return _stated(attributes)


def _choice(choice: Choice) -> Attributes:
    attributes = _explanation(choice_lines(choice)) | {
        "k8s.namespace.name": choice.namespace,
        "k8s.pod.name": choice.pod,
        "k8s.pod.uid": choice.uid,
        "k8s.node.name": choice.node,
        "muster.basis": choice.basis.value,
        "muster.cards": choice.cards,
        "muster.domain": choice.domain,
        "muster.scored_for": choice.scored_for,
    }
    if choice.alike:
        attributes["muster.alike"] = choice.alike
    for kind, contest in (("node", choice.among_nodes), ("card", choice.among_cards)):
        attributes |= _contest(f"muster.{kind}", contest) if contest else {}
    return _stated(attributes)


def _contest(prefix: str, contest: Contest) -> Attributes:
    attributes: Attributes = {
        f"{prefix}.total": contest.total,
        f"{prefix}.left": contest.left,
        f"{prefix}.tied": contest.tied,
        f"{prefix}.runner_up": contest.runner_up,
    }
    attributes |= {f"{prefix}.removed.{name}": count for name, count in contest.removed.items()}
    for plugin, scores in contest.scores.items():
        keys = (f"{prefix}.score.{plugin}", f"{prefix}.runner_up_score.{plugin}")
        attributes |= dict(zip(keys, scores, strict=False))
    return attributes


def _explanation(lines: Iterable[str]) -> Attributes:
    return {"muster.explanation": clipped("\n".join(lines))}


def _stated(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value not in ("", ())}
