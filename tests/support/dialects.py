"""PodGroups as their adapters read them."""

import msgspec

from muster.kube.dialects.membership import ADAPTERS
from muster.model.wire import timestamp
from tests.support.manifests import pod_group

NOW = 1_800_000_000
CRD_DIALECTS = [str(dialect) for dialect in ADAPTERS]


def read_group(dialect, min_member=2, *, status=None, metadata=None, **options):
    metadata = {"namespace": "team", "creationTimestamp": timestamp(NOW), **(metadata or {})}
    manifest = pod_group(dialect, "g", min_member, metadata=metadata, **options)
    return ADAPTERS[dialect].read_pod_group(msgspec.json.encode(manifest | {"status": status}))
