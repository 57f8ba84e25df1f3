"""Options that several commands share."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from muster.model.errors import InputError, quoted

if TYPE_CHECKING:
    from muster.framework import Framework
    from muster.framework.config import Config


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


ConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Actions and plugins, in Volcano's form.")
]
GangsFromOwnersOption = Annotated[
    bool,
    typer.Option(
        "--gangs-from-owners", help="Start the pods of JobSets, RayClusters and such as gangs."
    ),
]
OutputOption = Annotated[Output, typer.Option("--output", "-o", help="The form of the output.")]
NamespaceOption = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Look in this namespace.")
]
AllNamespacesOption = Annotated[
    bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")
]
ContextOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The kubeconfig context to use.")
]
KubeconfigOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Default: kubectl's file, else the pod's own account."),
]
SchedulerNamespaceOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Where Muster runs. [default: look in all namespaces]"),
]
TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", min=0, help="How long to plan on the copy, at most.")
]
DEFAULT_TIMEOUT_SECONDS = 30.0


def load_framework(path: Path | None, *, gangs_from_owners: bool = False) -> "Framework":
    return load_config(path, gangs_from_owners=gangs_from_owners)[1]


def load_config(
    path: Path | None, *, gangs_from_owners: bool = False
) -> tuple["Config", "Framework"]:
    """The config and its framework. Building the framework validates the plugins' arguments."""
    from muster.framework import Framework
    from muster.framework.config import Config
    from muster.kube.documents import read_documents

    documents = read_documents(path) if path else []
    try:
        config = Config.of_file(documents, gangs_from_owners=gangs_from_owners)
        return config, Framework(config)
    except InputError as error:
        raise InputError(f"{path or 'the default config'}: {error}") from error


def checked_scheduler_names(names: list[str]) -> list[str]:
    for name in names:
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,200}[a-z0-9])?", name):
            raise InputError(f"--scheduler-name {quoted(name)} is not a name that a pod can use")
    return names
