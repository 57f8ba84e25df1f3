"""Loads the API server's address and our credentials, from a kubeconfig or a service account.

A token is reloaded as it ages, or when an exec plugin said that it expires. The address and the
certificates are read once.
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

from muster.kube.exec_plugin import log_in
from muster.kube.kubeconfig import select_context, with_login
from muster.kube.library import (
    SERVICE_HOST_ENV_NAME,
    Configuration,
    InClusterConfigLoader,
    KubeConfigLoader,
    RESTClientObject,
)
from muster.model.errors import InputError

log = structlog.get_logger()
# The kubeconfig loader logs each error that it raises, and Muster reports those itself.
logging.getLogger(KubeConfigLoader.__module__).disabled = True

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_LIFE_SECONDS = 60

# A plugin whose clock differs from ours must not be run for every request.
_SHORTEST_LIFE_SECONDS = 5

# Returns the monotonic time at which the token expires, or None if it does not say.
_Load = Callable[[Configuration], Awaitable[float | None]]


class Credentials:
    """One identity at one API server, shared by any number of clients."""

    def __init__(
        self, configuration: Configuration, namespace: str, load: _Load, expires: float | None
    ) -> None:
        self.configuration = configuration
        self.server = str(configuration.host)
        self.namespace = namespace
        self.authorization = _authorization(configuration)
        self._load = load
        self._expires = expires
        self._reloaded_at = time.monotonic()
        self._reloading = anyio.Lock()

    def copy(self) -> "Credentials":
        """For the clients of another event loop, which cannot share the lock."""
        return Credentials(self.configuration, self.namespace, self._load, self._expires)

    @property
    def stale(self) -> bool:
        """True for the one caller that should reload. The others go on with the old token."""
        due = self._expires or self._reloaded_at + _TOKEN_LIFE_SECONDS
        return time.monotonic() > due and not self._reloading.locked()

    async def reload(self, used_at: float) -> None:
        """Fetch the token anew, unless another task has since the monotonic time `used_at`.

        If the fetch fails, the old token stays, as it may still be good.
        """
        async with self._reloading:
            if self._reloaded_at > used_at:
                return
            expires = None
            try:
                configuration = Configuration()
                expires = await self._load(configuration)
                self.authorization = _authorization(configuration)
            except Exception as error:
                log.warning("cannot reload the API token", error=_describe(error))
            finally:
                self._reloaded_at, self._expires = time.monotonic(), expires


async def load_credentials(kubeconfig: Path | None, context: str | None = None) -> Credentials:
    """Use the given file, else the files that kubectl would, else the pod's service account."""
    paths = [kubeconfig] if kubeconfig else _environment_kubeconfigs()
    chosen = kubeconfig or context or any(map(_has_content, paths))
    if not chosen and os.environ.get(SERVICE_HOST_ENV_NAME):
        with _as_input_error("the pod's service account"):
            return await _from_service_account()
    with _as_input_error(f"kubeconfig {os.pathsep.join(map(str, paths))}"):
        return await _from_kubeconfig(paths, context)


async def _from_service_account() -> Credentials:
    async def load(configuration: Configuration) -> None:
        token, certificate = str(_SERVICE_ACCOUNT / "token"), str(_SERVICE_ACCOUNT / "ca.crt")
        loader = InClusterConfigLoader(token, certificate, try_refresh_token=False)
        loader.load_and_set(configuration)

    namespace = await anyio.Path(_SERVICE_ACCOUNT, "namespace").read_text()
    return await _open(load, namespace.strip())


async def _from_kubeconfig(paths: list[Path], context: str | None) -> Credentials:
    # Chosen once, so that a later `kubectl config use-context` cannot send another cluster's
    # token to this one.
    config, namespace = select_context(paths, context)

    user = next((each["user"] for each in config.get("users", ())), None)

    async def load(configuration: Configuration) -> float | None:
        given, expires = config, None
        if user and "exec" in user:
            fields, seconds = await log_in(user, config["clusters"][0]["cluster"])
            expires = time.monotonic() + max(seconds, _SHORTEST_LIFE_SECONDS)
            given = with_login(config, fields)
        await KubeConfigLoader(given, config_base_path=None).load_and_set(configuration)
        return expires

    return await _open(load, namespace)


def _environment_kubeconfigs() -> list[Path]:
    """`os.path` raises nothing in a container whose user has no home, or may not enter it."""
    names = [name for name in os.environ.get("KUBECONFIG", "").split(os.pathsep) if name]
    paths = [Path(name) for name in map(os.path.expanduser, names or ["~/.kube/config"])]
    return list(filter(os.path.exists, paths)) or paths


def _has_content(path: Path) -> bool:
    with suppress(OSError):
        return path.stat().st_size > 0
    return False


async def _open(load: _Load, namespace: str) -> Credentials:
    configuration = Configuration()
    expires = await load(configuration)
    url = urlsplit(str(configuration.host))

    # Left to aiohttp, the proxy variables would be read on a thread for every request.
    configuration.trust_env = False
    configuration.proxy = configuration.proxy or _environment_proxy(url.scheme, url.hostname or "")
    if (scheme := urlsplit(configuration.proxy or "").scheme).startswith("socks"):
        raise InputError(f"the proxy is {scheme}, and Muster can use only an HTTP proxy")
    # Python 3.13 refuses cluster CAs that Go, and so every other client, accepts.
    configuration.disable_strict_ssl_verification = True
    # Opening a session parses the certificates, so a bad one is reported now.
    await RESTClientObject(configuration).close()
    return Credentials(configuration, namespace, load, expires)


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
