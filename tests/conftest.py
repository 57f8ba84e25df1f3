"""Keeps every test, and every process a test starts, away from real clusters and collectors."""

import gc
import os

_AMBIENT_PREFIXES = ("KUBERNETES_", "OTEL_", "HELM_")

# Done on import, as some libraries read these when they are imported.
for name in [name for name in os.environ if name.startswith(_AMBIENT_PREFIXES)]:
    del os.environ[name]
os.environ["KUBECONFIG"] = os.devnull  # if unset, it would mean ~/.kube/config
# Kubernetes' programs then use more memory and one core each, for less CPU in all.
os.environ |= {"GOGC": "400", "GOMAXPROCS": "1"}

gc.set_threshold(50_000, 20, 20)  # As `muster` does, since the core leaves few cycles.


def pytest_collection_modifyitems(items):
    """The longest files that never wait go first, so that no worker is left alone with one."""
    first = {"test_properties.py": 0, "test_sharing_properties.py": 1}
    items.sort(key=lambda item: first.get(item.path.name, len(first)))
    gc.freeze()  # Some tests run the collector, which need not search every module and test.
