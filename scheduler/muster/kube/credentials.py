"""Loads the API server's address and our credentials, from a kubeconfig or a service account.

The token is reloaded as it ages. The address and the certificates are read once.
"""

import binascii
import ipaddress
import logging
import os
import ssl
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import structlog
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from kubernetes_asyncio.config.incluster_config import SERVICE_HOST_ENV_NAME, InClusterConfigLoader
from kubernetes_asyncio.config.kube_config import KubeConfigLoader

from muster.kube.kubeconfig import select_context
from muster.model.errors import InputError

log = structlog.get_logger()
# The kubeconfig loader logs each error that it raises, and Muster reports those itself.
logging.getLogger(KubeConfigLoader.__module__).disabled = True

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_LIFE_SECONDS = 60

_Load = Callable[[Configuration], Awaitable[None]]


class Credentials:
    """One identity at one API server, shared by any number of clients."""

    def __init__(self, configuration: Configuration, namespace: str, load: _Load) -> None:
        self.configuration = configuration
        self.server = str(configuration.host)
        self.namespace = namespace
        self.authorization = _authorization(configuration)
        self._load = load
        self._reloaded_at = time.monotonic()
        self._reloading = anyio.Lock()

    def copy(self) -> "Credentials":
        """For the clients of another event loop, which cannot share the lock."""
        return Credentials(self.configuration, self.namespace, self._load)

    @property
    def stale(self) -> bool:
        """True for the one caller that should reload. The others go on with the old token."""
        aged = time.monotonic() - self._reloaded_at > _TOKEN_LIFE_SECONDS
        return aged and not self._reloading.locked()

    async def reload(self, used_at: float) -> None:
        """Fetch the token anew, unless another task has since the monotonic time `used_at`.

        If the fetch fails, the old token stays, as it may still be good.
        """
        async with self._reloading:
            if self._reloaded_at > used_at:
                return
            try:
                configuration = Configuration()
                await self._load(configuration)
                self.authorization = _authorization(configuration)
            except Exception as error:
                log.warning("cannot reload the API token", error=_describe(error))
            finally:
                self._reloaded_at = time.monotonic()


async def load_credentials(kubeconfig: Path | None, context: str | None = None) -> Credentials:
    """Use the given file, else the pod's service account, else the files that kubectl would."""
    if kubeconfig is None and context is None and os.environ.get(SERVICE_HOST_ENV_NAME):
        with _as_input_error("the pod's service account"):
            return await _from_service_account()
    paths = [kubeconfig] if kubeconfig else _environment_kubeconfigs()
    with _as_input_error(f"kubeconfig {os.pathsep.join(map(str, paths))}"):
        return await _from_kubeconfig(paths, context)


async def _from_service_account() -> Credentials:
    async def load(configuration: Configuration) -> None:
        token, certificate = str(_SERVICE_ACCOUNT / "token"), str(_SERVICE_ACCOUNT / "ca.crt")
        loader = InClusterConfigLoader(token, certificate, try_refresh_token=False)
        loader.load_and_set(configuration)

    configuration = await _configure(load)
    namespace = await anyio.Path(_SERVICE_ACCOUNT, "namespace").read_text()
    return Credentials(configuration, namespace.strip(), load)


async def _from_kubeconfig(paths: list[Path], context: str | None) -> Credentials:
    # Chosen once, so that a later `kubectl config use-context` cannot send another cluster's
    # token to this one.
    config, namespace = select_context(paths, context)

    async def load(configuration: Configuration) -> None:
        await KubeConfigLoader(config, config_base_path=None).load_and_set(configuration)

    return Credentials(await _configure(load), namespace, load)


def _environment_kubeconfigs() -> list[Path]:
    names = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    paths = [Path(name).expanduser() for name in [n for n in names if n] or ["~/.kube/config"]]
    return [path for path in paths if path.exists()] or paths


async def _configure(load: _Load) -> Configuration:
    configuration = Configuration()
    await load(configuration)
    url = urlsplit(str(configuration.host))

    # Left to aiohttp, the proxy variables would be read on a thread for every request.
    configuration.trust_env = False
    configuration.proxy = configuration.proxy or _environment_proxy(url.scheme, url.hostname or "")
    # Python 3.13 refuses cluster CAs that Go, and so every other client, accepts.
    configuration.disable_strict_ssl_verification = True
    # Opening a session parses the certificates, so a bad one is reported now.
    await RESTClientObject(configuration).close()
    return configuration


def _environment_proxy(scheme: str, host: str) -> str | None:
    """The proxy that kubectl would use: none for loopback, and NO_PROXY may hold CIDRs."""
    proxies = urllib.request.getproxies()
    if host == "localhost" or urllib.request.proxy_bypass(host):
        return None
    for network in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    return proxies.get(scheme)


def _authorization(configuration: Configuration) -> str | None:
    # A token file usually ends in a newline, which a header may not hold.
    value = configuration.api_key.get("BearerToken", "").strip()
    if not value.isprintable():
        raise InputError("the token holds a line break or a control character")
    return value or None


@contextmanager
def _as_input_error(source: str) -> Iterator[None]:
    """The library validates little, so bad input can surface as any kind of exception."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{source}: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLError | binascii.Error):
        return "a certificate or key in it is not valid"
    return " ".join(str(error).split()) or type(error).__name__
