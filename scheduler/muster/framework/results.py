"""Checks on what plugin code hands back. Each runs inside the guard, so its plugin gets the blame.

The state and the service trust these values, and a wrong one there would end the process.
"""

import math
from collections.abc import Iterable
from numbers import Real

import msgspec

from muster.framework.hints import Change
from muster.framework.holds import Placeholder, Reservation
from muster.framework.moves import Move
from muster.framework.plans import BindContext, Plan, Refusal
from muster.framework.steps import StepRegistry
from muster.model.causes import Cause
from muster.model.pods import Pod

_SEQUENCE = (tuple, list)


def check_outcome(outcome: Plan | Refusal | None, steps: StepRegistry) -> None:
    if isinstance(outcome, Plan):
        _expect_each("a plan's placements", outcome.placements, BindContext)
        for context in outcome.placements:
            check_bind_context(context, steps)
        if (outcome.victims, outcome.placeholders, outcome.moves) != ((), (), ()):
            _expect_each("a plan's victims", outcome.victims, Pod)
            _expect_each("a plan's placeholders", outcome.placeholders, Placeholder)
            _expect_each("a plan's moves", outcome.moves, Move)
        if outcome.reservation is not None:
            _expect("a plan's reservation", outcome.reservation, Reservation)
        if outcome.rest is not None:
            _check_refusal(outcome.rest)
    elif isinstance(outcome, Refusal):
        _check_refusal(outcome)
    elif outcome is not None:
        raise TypeError(f"the outcome must be a Plan or a Refusal, not {outcome!r}")


def check_bind_context(context: BindContext, steps: StepRegistry) -> None:
    if not (isinstance(context.pod, Pod) and isinstance(context.node, str)):
        raise TypeError("a bind context must have a Pod and the name of a node")
    if not isinstance(context.extensions, dict):
        raise TypeError("extensions must be a dict")
    if context.annotations != {}:
        _expect("annotations", context.annotations, dict)
        if not all(isinstance(text, str) for pair in context.annotations.items() for text in pair):
            raise TypeError("annotations must be strings")
        msgspec.json.encode(context.annotations)  # A string can hold what JSON cannot.
    if context.steps != []:
        _expect("steps", context.steps, _SEQUENCE)
        for step in context.steps:
            steps.check(step)


def check_cause(cause: Cause) -> None:
    _expect("a cause", cause, Cause)
    _expect_each("a cause's fields", (cause.reason, cause.message, cause.topic), str)
    msgspec.json.encode(cause)


def _check_refusal(refusal: Refusal) -> None:
    _expect("a refusal", refusal, Refusal)
    check_cause(refusal.cause)
    _expect("a refusal's wake_on", refusal.wake_on, Change)
    hash(refusal.signature)
    for number in (refusal.found, refusal.retry_at, refusal.evict_after, refusal.reserve_after):
        if not isinstance(number, (float, int, Real)) or math.isnan(number):
            raise TypeError(f"a refusal's counts and times must be numbers, not {number!r}")


def _expect(what: str, value: object, expected: type | tuple[type, ...]) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{what} must be {getattr(expected, '__name__', 'a tuple')}, not {value!r}")


def _expect_each(what: str, values: Iterable[object], expected: type) -> None:
    _expect(what, values, _SEQUENCE)
    for value in values:
        if not isinstance(value, expected):
            _expect(what, value, expected)
