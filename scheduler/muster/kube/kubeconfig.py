"""Reads kubeconfig files and picks one context's cluster and user, by kubectl's rules.

The client library's own reader lets the last file choose the context, depends on the locale, and
quotes whole entries, tokens included, in its errors. So the library gets only the chosen entries.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import yaml

from muster.kube.bounded import check_yaml, read_bytes
from muster.kube.library import ConfigNode
from muster.model.errors import InputError, quoted


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""
    namespace: str | None = None


class _Entry(msgspec.Struct):
    name: str
    context: _Context | None = None
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    contexts: list[_Entry] | None = None
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None


def select_context(paths: Sequence[Path], name: str | None) -> tuple[dict[str, Any], str]:
    """A kubeconfig that holds only the named or current context, and that context's namespace."""
    files = {path: _read(path) for path in paths}
    name = name or next((f.current_context for f in files.values() if f.current_context), None)
    if not name:
        raise InputError("no current-context is set")

    context = _find(files, "context", name)[1].context or _Context()
    cluster_path, cluster = _find(files, "cluster", context.cluster)
    if not (server := (cluster.cluster or {}).get("server")):
        raise InputError(f"cluster {quoted(cluster.name)} has no server")
    if not _is_url(str(server)):
        raise InputError(f"server {quoted(server)} is not an http or https URL")
    config = {
        "current-context": name,
        "contexts": [{"name": name, "context": msgspec.to_builtins(context)}],
        "clusters": [_located(cluster_path, cluster.name, "cluster", cluster.cluster)],
    }
    if context.user:
        user_path, user = _find(files, "user", context.user)
        if (user.user or {}).get("as"):
            # The library would ignore `as`, and act with the wider rights of the real user.
            raise InputError(f"user {quoted(user.name)} needs impersonation, which Muster lacks")
        config["users"] = [_located(user_path, user.name, "user", user.user)]
    return config, context.namespace or "default"


def with_login(config: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
    """A selected kubeconfig, with what its user's exec plugin returned in place of the plugin."""
    (user,) = config["users"]
    settings = user.value["user"] | {"exec": None} | fields
    return config | {"users": [_located(Path(user.path), user["name"], "user", settings)]}


def _read(path: Path) -> _File:
    try:
        data = read_bytes(path.absolute())
        check_yaml(data, unique_keys=False)
        return msgspec.convert(yaml.safe_load(data) or {}, _File)
    except OSError as error:
        raise InputError(error.strerror) from error
    except yaml.YAMLError as error:
        # The parser's own text quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"not YAML (line {mark.line + 1})" if mark else "not YAML") from error
    except msgspec.ValidationError as error:
        raise InputError(f"not a kubeconfig ({error})") from error


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _find(files: dict[Path, _File], kind: str, name: str) -> tuple[Path, _Entry]:
    for path, file in files.items():
        for entry in getattr(file, f"{kind}s") or ():
            if entry.name == name:
                return path, entry
    raise InputError(f"there is no {kind} named {quoted(name)}")


def _located(path: Path, name: str, kind: str, settings: dict[str, Any] | None) -> ConfigNode:
    """An entry that knows its file, against which the file names inside it are resolved."""
    given = {key: value for key, value in (settings or {}).items() if value not in (None, "")}
    return ConfigNode(f"{kind} {name}", {"name": name, kind: given}, str(path))
