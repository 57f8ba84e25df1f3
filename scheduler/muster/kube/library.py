"""The parts of the client library that Muster uses: configuration, credentials and the session.

The library's packages import every generated API class and model, which is a quarter of Muster's
start-up. So each of those packages is run only once someone, such as a plugin, asks it for more.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

_ROOT = "kubernetes_asyncio"


def _defer(package: str, **modules: str) -> None:
    """`modules` says which of the package's modules has each of the names that are needed."""
    if package in sys.modules or not ((spec := find_spec(package)) and (loader := spec.loader)):
        return
    deferred = sys.modules[package] = module_from_spec(spec)
    if "." in package:
        parent, _, child = package.rpartition(".")
        setattr(sys.modules[parent], child, deferred)

    def find(name: str) -> object:
        if name in modules:
            return getattr(import_module(f"{package}.{modules[name]}"), name)
        if name.startswith("__") and name not in ("__all__", "__version__"):
            raise AttributeError(name)  # Tools ask every loaded module for such names.
        if find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        del vars(deferred)["__getattr__"]
        loader.exec_module(deferred)
        return getattr(deferred, name)

    vars(deferred)["__getattr__"] = find


_defer(_ROOT)
_defer(f"{_ROOT}.client", ApiClient="api_client", Configuration="configuration")
_defer(f"{_ROOT}.client.models")

from kubernetes_asyncio.client.configuration import Configuration  # noqa: E402
from kubernetes_asyncio.client.rest import RESTClientObject  # noqa: E402
from kubernetes_asyncio.config.incluster_config import (  # noqa: E402
    SERVICE_HOST_ENV_NAME,
    InClusterConfigLoader,
)
from kubernetes_asyncio.config.kube_config import (  # noqa: E402
    ConfigNode,
    FileOrData,
    KubeConfigLoader,
)

__all__ = [
    "SERVICE_HOST_ENV_NAME",
    "ConfigNode",
    "Configuration",
    "FileOrData",
    "InClusterConfigLoader",
    "KubeConfigLoader",
    "RESTClientObject",
]
