"""Version 1 of the evictions in `muster-status`. Clusters hold this text, so never edit it."""

import json

import pytest

from muster.kube.wire.evictions import SECTION, EvictedPod, read_records, write_records
from muster.kube.wire.tenant_status import key_of, path_of
from muster.model.errors import InputError
from muster.model.evictions import Grounds

NOW = 1_900_000_100
STORED = """{"version":1,"evictions":[{"id":"5f2c9a71b0de","at":1900000000,"grounds":"Priority",
"queue":"team","gang":"train","run":"r","owners":[{"kind":"Job","name":"train","uid":"u",
"controller":false,"apiVersion":""}],"partial":true,"byQueue":"team","byGang":"ml/serve",
"traceId":"t","count":2,"lostGpuSeconds":7200,"pods":[{"name":"train-0","node":"n1",
"cards":["GPU-1"]}],"others":{"n2":"721cf252"}}]}"""


def test_it_is_stored_in_the_same_place():
    assert path_of("ml") == "/api/v1/namespaces/ml/configmaps/muster-status"
    assert key_of(SECTION, "muster") == "evictions.muster"


def test_it_is_read_whole_and_kept():
    [record] = read_records(STORED, NOW)
    assert record.pod("train-0") == EvictedPod("train-0", "n1", ("GPU-1",))
    assert record.pod("train-1") == EvictedPod("train-1", "n2")
    assert json.loads(write_records([], STORED, NOW)) == json.loads(STORED)


def test_the_grounds_keep_their_names():
    evicted = "Priority", "Guarantee", "FairShare", "Overrun", "Move", "Unstated"
    assert {*evicted, "HalfBound", "RepairTimeout", "LateBind", "NotAdmitted"} <= {*Grounds}


def test_a_later_release_may_add_fields_and_grounds():
    [record] = read_records(STORED.replace('"Priority"', '"Weather","wind":3'), NOW)
    assert record.grounds == "Weather"


def test_a_later_version_is_left_alone():
    later = STORED.replace('"version":1', '"version":2')
    assert write_records(read_records(STORED, NOW), later, NOW) == later
    with pytest.raises(InputError, match="version 2"):
        read_records(later, NOW)
