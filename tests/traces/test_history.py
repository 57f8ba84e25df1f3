import re
import tracemalloc

import pytest
from msgspec import structs

from muster.model.decisions import Basis, Choice, Decision
from muster.runtime.traces.history import BYTES_IN_ALL, CYCLES_PER_GANG
from muster.runtime.traces.tracer import Tracer
from tests.traces.cycles import cycle


def test_trace_ids_are_distinct_and_well_formed():
    tracer = Tracer()
    ids = {tracer.new_trace_id() for _ in range(1000)}
    assert len(ids) == 1000
    assert all(re.fullmatch("[0-9a-f]{32}", trace_id) for trace_id in ids)


def test_a_gang_keeps_its_latest_cycles_oldest_first():
    tracer = Tracer()
    cycles = [cycle() for _ in range(25)]
    for each in cycles:
        tracer.record(each)
    assert tracer.recent("ml/train") == cycles[-CYCLES_PER_GANG:]
    assert tracer.recent("other/train") == []


def test_a_huge_noisy_gang_pushes_out_only_its_own_cycles():
    tracer = Tracer()
    quiet, noisy = cycle("ml/quiet"), cycle("ml/noisy", members=5000)
    tracer.record(quiet)
    for _ in range(1000):
        tracer.record(noisy)
    assert tracer.recent("ml/quiet") == [quiet]
    assert tracer.recent("ml/noisy") == [noisy]


def test_the_gang_that_was_quiet_longest_is_forgotten_first():
    tracer = Tracer()
    tracer.record(cycle("ml/active"))
    for index in range(100):
        tracer.record(cycle(f"ml/job-{index}", members=1000))
        tracer.record(cycle("ml/active"))
    assert tracer.recent("ml/job-0") == []
    assert len(tracer.recent("ml/job-99")) == 1
    assert len(tracer.recent("ml/active")) == CYCLES_PER_GANG


@pytest.mark.parametrize(("gangs", "members"), [(25_000, 1), (150, 1000)])
def test_memory_is_bounded(gangs, members):
    tracer = Tracer()
    tracemalloc.start()
    try:
        for index in range(gangs):
            tracer.record(cycle(f"ml/job-{index}", members))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used < BYTES_IN_ALL


def test_cycles_with_decisions_fill_less_than_half_of_the_bound():
    choices = (Choice("ml", f"job-{n}", f"uid-{n}", 8, Basis.SCORE, f"node-{n}") for n in range(8))
    decided = structs.replace(cycle(members=8), decision=Decision(choices=tuple(choices)))
    tracer = Tracer()
    tracemalloc.start()
    try:
        for index in range(2000):
            tracer.record(last := structs.replace(decided, gang=f"ml/job-{index}"))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tracer.recent("ml/job-0"), tracer.recent(last.gang)) == ([], [last])
    assert used < BYTES_IN_ALL / 2


def test_a_message_that_is_not_valid_unicode_is_kept_as_far_as_it_can_be():
    tracer = Tracer()
    tracer.record(structs.replace(cycle(), message="bad \ud800 text"))
    assert tracer.recent("ml/train")[0].message == "bad ? text"
