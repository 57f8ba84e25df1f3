"""A pod's probes, which only the simulator and the pretend kubelet read."""

import msgspec

from muster.model.wire import Wire


class _Probe(Wire, frozen=True):
    initial_delay_seconds: int = 0


class _Container(Wire, frozen=True):
    startup_probe: _Probe = _Probe()
    readiness_probe: _Probe = _Probe()


def startup_seconds(containers: object) -> int:
    """The least time that a pod takes to become ready. A probe that cannot be read adds none."""
    try:
        found = msgspec.convert(containers, list[_Container])
    except msgspec.ValidationError:
        return 0
    probes = (probe for each in found for probe in (each.startup_probe, each.readiness_probe))
    return max((0, *(probe.initial_delay_seconds for probe in probes)))
