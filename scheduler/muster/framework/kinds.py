"""How a plugin describes a kind of object that Muster is to watch for it."""

from collections.abc import Callable

from msgspec import Struct

from muster.framework.hints import Change
from muster.model.catalog import Entry
from muster.model.owners import Layout
from muster.model.pods import Pod


class WatchedKind(Struct, frozen=True):
    """The service, the simulator, `explain` and `doctor` all learn of a kind from this value."""

    api_version: str
    name: str
    plural: str
    entry: type[Entry]  # The class that the catalog files the objects under.
    decode: Callable[[bytes], Entry]  # From one object's JSON.
    namespaced: bool = False
    change: Change = Change.PLUGIN_OBJECT
    rights: tuple[str, ...] = ()  # Beyond list and watch: "patch", or "patch status".
    optional: bool = False  # If the kind is not served or is forbidden, Muster goes on without it.
    # A copy of the cluster includes the kind only if a waiting pod passes this test.
    needed_by: Callable[[Pod], bool] | None = None
    other_versions: tuple[str, ...] = ()  # Of an optional kind, for where `api_version` lacks it.


class OwnerKind(Struct, frozen=True):
    """A kind whose objects make gangs of their pods, under `--gangs-from-owners`."""

    api_version: str
    name: str
    plural: str  # Empty if there is no object: `label` names the job, and `read` is given `{}`.
    read: Callable[[bytes], Layout]  # From one object's JSON.
    # Where pods belong to the object through a controller of another kind: that kind, and the
    # label of theirs that has the object's name.
    through: str = ""
    label: str = ""
    suspend: tuple[str, ...] = ()  # The path of the field that suspends an object.
    makes_gangs: bool = True  # If not, it only passes its settings on to the objects that it owns.

    @property
    def resource(self) -> str:
        """As kubectl and RBAC take it."""
        return f"{self.plural}.{self.api_version.rpartition('/')[0]}".rstrip(".")
