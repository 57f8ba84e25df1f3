"""The core, with each cycle traced as the service's actor traces it."""

from muster.cycle.placement.scorecard import Scorecard
from muster.cycle.run import run_cycle
from muster.runtime.metrics import Metrics
from muster.runtime.recorder import Recorder
from muster.runtime.traces.detail import Detail, decision_of
from muster.runtime.traces.lines import decision_lines
from muster.runtime.traces.tracer import Tracer
from muster.state import effects
from tests.support.core import Core


class Traced(Core):
    def __init__(self, *manifests, detailed=True, **options):
        """With `detailed` as None, the service's rate limit decides."""
        self.detailed = detailed
        super().__init__(*manifests, **options)

    def restart(self, state=None):
        self.tracer, self._detail, self._recorder = Tracer(), Detail(), None
        super().restart(state)

    @property
    def recorder(self):
        if not self._recorder:
            self._recorder = Recorder(self.tracer, Metrics(self.state), self.framework.stopwatch)
        return self._recorder

    def last(self, name):
        return self.tracer.recent(name if "/" in name else f"default/{name}")[-1]

    def lines(self, name):
        return decision_lines(self.last(name))

    def step(self):
        for effect in (produced := self.state.settle(self.now)):
            self.effects.append(effect)
            self._perform(effect)
            if isinstance(effect, effects.BindPod):
                self.recorder.bind_ended(effect, 0, None)
            elif isinstance(effect, effects.RecordEviction):
                self.recorder.gang_evicted(effect.eviction.cause, effect.pods)
        if not (produced or self.state.has_work):
            return False
        if not produced and (attempt := self.state.open_attempt(self.now)):
            self._cycle(attempt)
        return True

    def _cycle(self, attempt):
        self.tried.append(attempt.gang.name)
        limited = self.detailed is None
        card = self._detail.scorecard(attempt) if limited else Scorecard(detailed=self.detailed)
        cycle = run_cycle(self.framework, attempt.context, lambda _: None, card)
        proposed = _result(cycle)
        decision = decision_of(attempt, proposed, card, self.state.views)
        plan_id = self.recorder.new_plan_id()
        outcome = self.state.close_attempt(proposed, plan_id, self.now)
        overruled = outcome is not proposed
        self.recorder.cycle_closed(
            plan_id, attempt, outcome, 0, 0, overruled=overruled, decision=decision
        )


def _result(cycle):
    while True:
        try:
            next(cycle)
        except StopIteration as finished:
            return finished.value
