"""The stored form of past use."""

import pytest

from muster.framework import Tenant
from muster.kube.wire.usage import LARGEST_BYTES, read_history, write_history
from muster.model.errors import InputError
from muster.model.queues import GPU_PARTS
from muster.model.resources import GPU

# Clusters hold this text, so it must never be edited to make a test pass.
VERSION_1 = (
    '{"version":1,"at":1900000000.5,"tenants":[{"queue":"research","namespace":"vision",'
    '"use":{"nvidia.com/gpu":2.5,"cpu":0.25,"memory":1024.0}}]}'
)


def test_version_1_is_read_and_written():
    history = {Tenant("research", "vision"): {GPU: 2.5 * GPU_PARTS, "cpu": 250, "memory": 1024}}
    assert read_history(VERSION_1) == (history, 1900000000.5)
    assert write_history(history, 1900000000.5, {}) == (VERSION_1, 0)


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", '{"version":1}', VERSION_1[:-9]),
        *(VERSION_1.replace("2.5", bad) for bad in ("-1", "1e999", "1e300", '"x"')),
    ],
)
def test_damage_is_named(text):
    with pytest.raises(InputError, match="damaged"):
        read_history(text)


def test_when_it_is_full_the_least_use_is_left_out():
    history = {Tenant("q" * 253, f"n{n}"): {GPU: n + 1.0} for n in range(5000)}
    text, dropped = write_history(history, 0, {GPU: 5000})
    assert LARGEST_BYTES - 400 < len(text.encode()) <= LARGEST_BYTES
    assert read_history(text)[0].keys() == set(list(history)[dropped:])
