"""CEL selectors. Each is evaluated once for each distinct set of the values that it can read."""

from collections.abc import Callable, Hashable
from functools import lru_cache

from muster.model import limits
from muster.model.errors import InputError
from muster_plugins.devices.entries import Device

_MOST_VERDICTS = 1024
# In the steps that `limits.SELECTOR_COST` counts.
_LOOKUP_COST = 4
_CALL_COST = 100


class Selector:
    """Raises `InputError` for an expression that is malformed, unsupported or too costly."""

    def __init__(self, expression: str) -> None:
        try:
            from muster_plugins.devices.cel.program import Program
        except ImportError as error:
            raise InputError(f"CEL needs the package cel-expr-python: {error}") from error
        self._program = Program(expression)
        self.reads = tuple(sorted(self._program.reads))
        self._readers = [reader(path) for path in self.reads]
        self._verdicts: dict[Hashable, bool | str] = {}

    def verdict(self, device: Device, spend: Callable[[int], None]) -> bool | str:
        """Whether the device passes, or what went wrong. `spend` is told what that costs."""
        spend(_LOOKUP_COST + len(self._readers))
        values = tuple([read(device) for read in self._readers])
        if (verdict := self._verdicts.get(values)) is None:
            spend(_CALL_COST + self._program.cost)
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[values] = self._program.evaluate(device)
        return verdict


class Allowance:
    """Bounds what one pod's selectors cost over all devices, however many there are."""

    def __init__(self) -> None:
        self._debt = 0

    def credit(self, devices: int) -> None:
        self._debt = max(self._debt - devices * limits.SELECTOR_STEPS_PER_DEVICE, 0)

    def spend(self, steps: int) -> None:
        self._debt += steps
        limits.SELECTOR_TOTAL_COST.check(self._debt)


@lru_cache(maxsize=256)
def compiled(expression: str) -> Selector | str:
    """The selector, or what is wrong with it."""
    try:
        return Selector(expression)
    except InputError as error:
        return str(error)


def reader(path: tuple[str, ...]) -> Callable[[Device], Hashable]:
    """A function whose result is equal for devices that are alike at this path of `device`."""
    match path:
        case ("driver", *_):
            return lambda device: device.id.driver
        case ("allowMultipleAllocations", *_):
            return lambda device: device.shareable
        case ("attributes", domain, name):
            attribute = f"{domain}/{name}"
            return lambda device: device.attribute(attribute)
        case ("capacity", domain, name):
            capacity = f"{domain}/{name}"
            return lambda device: device.amount(capacity)
    return lambda device: (
        device.id.driver,
        device.shareable,
        *device.attributes.items(),
        *device.capacity.items(),
    )
