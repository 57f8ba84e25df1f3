import gc
import weakref

import anyio

from muster.runtime import garbage
from tests.support.waiting import eventually


class Knot:
    def __init__(self):
        self.itself = self


async def test_an_old_cycle_is_collected_though_no_count_is_reached():
    knot = Knot()
    alive = weakref.ref(knot)
    gc.collect()  # It is now as old as a connection that has served for a while.
    gc.disable()
    try:
        del knot
        assert alive()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(garbage.sweep)
            await eventually(lambda: alive() is None)
            tasks.cancel_scope.cancel()
    finally:
        gc.enable()


async def test_young_cycles_are_collected_while_a_full_collection_is_far_off(monkeypatch):
    monkeypatch.setattr(garbage, "_PERIOD_SECONDS", 0.01)
    monkeypatch.setattr(garbage, "_SHARE_OF_TIME", 1e-12)
    gc.disable()
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(garbage.sweep)
            for _ in range(3):
                alive = weakref.ref(Knot())
                await eventually(lambda alive=alive: alive() is None)
            tasks.cancel_scope.cancel()
    finally:
        gc.enable()
