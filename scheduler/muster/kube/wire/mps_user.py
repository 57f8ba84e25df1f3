"""The user that a pod's slices run as. Only pods with slices are read for it."""

import msgspec

from muster.kube.wire.requests import Container, asked_by
from muster.model.gpus import Users
from muster.model.profiles import requested_profiles
from muster.model.wire import Raw, Wire


class _Security(Wire, frozen=True):
    run_as_user: int | None = None


class _Container(Container, frozen=True):
    image: str = ""
    security_context: _Security | None = None


class _Spec(Wire, frozen=True):
    containers: tuple[_Container, ...]
    init_containers: tuple[_Container, ...] = ()
    security_context: _Security | None = None
    host_users: bool | None = None


class _Pod(Wire, frozen=True):
    spec: _Spec


_decode = msgspec.json.Decoder(_Pod).decode


def read_mps_user(raw: Raw) -> str:
    """Without a `runAsUser`, the image names the user. Only the same image surely has the same."""
    spec = _decode(raw).spec

    def uid(container: _Container) -> int | None:
        contexts = filter(None, (container.security_context, spec.security_context))
        return next((each.run_as_user for each in contexts if each.run_as_user is not None), None)

    apps, inits = (
        [each for each in containers if requested_profiles(asked_by(each))]
        for containers in (spec.containers, spec.init_containers)
    )
    sidecars: set[int | None] = set()
    stages = []
    for container in inits:
        stages.append(sidecars | {uid(container)})
        if container.is_sidecar:
            sidecars = stages[-1]
    if any(len(uids - {None}) > 1 for uids in (*stages, sidecars.union(map(uid, apps)))):
        return Users.SEVERAL
    users = {
        f"image {each.image}" if uid(each) is None else f"uid {uid(each)}" for each in apps + inits
    }
    return users.pop() if len(users) == 1 and spec.host_users is not False else Users.OWN
