"""The tables that make up the state. The modules beside this one are the rules that change them."""

from muster.framework import Framework
from muster.model.pods import Pod
from muster.state.catalog import Entries
from muster.state.effects import Effect, ReleasePod
from muster.state.gang import Gang, Launch
from muster.state.gang_cache import GangCache
from muster.state.holds import Holds
from muster.state.ledger import Ledger
from muster.state.queue import PriorityQueue
from muster.state.timers import Timers


class Books:
    def __init__(self, framework: Framework, scheduler_names: frozenset[str]) -> None:
        self.framework = framework
        self.scheduler_names = scheduler_names
        self.epoch: int | None = None  # None on a standby.
        self.pods: dict[str, Pod] = {}
        self.catalog = Entries()
        self.ledger = Ledger()
        self.holds = Holds(self.ledger)
        self.gangs = GangCache()
        self.queue = PriorityQueue()
        self.timers = Timers()
        self.launches: dict[str, Launch] = {}
        self.turns: dict[str, dict[str, Launch]] = {}  # By node, the unsent binds, by pod.
        self.stirred: set[str] = set()  # Nodes on which those may have their turn now.
        self.released: set[str] = set()  # Pods that we are deleting, until the watch shows it.
        self.effects: list[Effect] = []

    def release(self, pod: Pod, message: str) -> None:
        if pod.uid not in self.released:
            self.released.add(pod.uid)
            self.effects.append(ReleasePod(pod, message))

    def is_losing_members(self, gang: Gang) -> bool:
        return not self.released.isdisjoint(gang.members.bound) if self.released else False
