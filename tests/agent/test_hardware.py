"""Reading cards, with NVML's functions replaced but its errors and constants real."""

from types import SimpleNamespace

import pynvml
import pytest

from muster.agent.hardware import HardwareError, Nvml
from muster.kube.wire.inventory import Card

MIB = 2**20


def failing(code):
    def call(*arguments):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def driver(monkeypatch):
    """Three cards, whose handles are their indices: an H100, a P100, and one in MIG mode."""
    driver = SimpleNamespace(lost=set(), events=[])

    def handle(index):
        return failing(pynvml.NVML_ERROR_GPU_IS_LOST)() if index in driver.lost else index

    def mig_mode(card):
        return failing(pynvml.NVML_ERROR_NOT_SUPPORTED)() if card == 1 else [card // 2] * 2

    def next_event(events, timeout):
        return driver.events.pop() if driver.events else failing(pynvml.NVML_ERROR_TIMEOUT)()

    functions = {
        "Init": lambda: None,
        "EventSetCreate": object,
        "EventSetWait_v2": next_event,
        "DeviceRegisterEvents": lambda *arguments: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": handle,
        "DeviceGetMigMode": mig_mode,
        "DeviceGetUUID": lambda card: f"GPU-{card}",
        "DeviceGetMinorNumber": lambda card: 7 - card,
        "DeviceGetName": lambda card: ("H100", "P100")[card],
        "DeviceGetCudaComputeCapability": lambda card: ((9, 0), (6, 0))[card],
        "DeviceGetMemoryInfo": lambda card, version: SimpleNamespace(
            total=(81559, 16384)[card] * MIB, reserved=449 * MIB + 1
        ),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    return driver


async def health(nvml):
    return [card.healthy for card in await nvml.cards()]


async def test_cards_are_described_and_those_in_mig_mode_left_out(driver):
    assert await Nvml().cards() == (
        Card("GPU-0", 0, "H100", 81559, 450, most_clients=48),
        Card("GPU-1", 1, "P100", 16384, 450, most_clients=16, multi_user=False),
    )


async def test_a_cards_device_node_goes_by_its_minor_number_and_not_its_index(driver):
    nvml = Nvml()
    await nvml.cards()
    assert nvml.minors() == {"GPU-0": 7, "GPU-1": 6}


async def test_a_lost_card_is_unhealthy_until_it_answers_again(driver):
    nvml = Nvml()
    await nvml.cards()
    driver.lost.add(0)
    assert await health(nvml) == [False, True]
    driver.lost.clear()
    assert await health(nvml) == [True, True]


async def test_a_cards_own_fault_lasts_but_a_programs_fault_does_not_count(driver):
    nvml = Nvml()
    driver.events += [
        SimpleNamespace(device=0, eventData=31),
        SimpleNamespace(device=1, eventData=48),
    ]
    assert await health(nvml) == await health(nvml) == [True, False]


async def test_a_missing_driver_is_named(driver, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    with pytest.raises(HardwareError, match="Library Not Found"):
        await Nvml().cards()
