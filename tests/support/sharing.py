"""Teams' work for the tests of sharing. A pod asks for one GPU and one CPU unless it says so."""

from tests.support.manifests import gang, pod, slice_of

HIGH = 10
SHARED_CARDS = {"plugins": {"cards": {"arguments": {"shareAcrossQueues": True}}}}
PROTECTED = {"preemptible": "false"}


def work(name, team, gpus=1, *, cpu=1, gb=0, labels=None, settings=None, **spec):
    """With `gb`, a slice. `settings` are muster.dev keys."""
    return pod(
        name,
        0 if gb else gpus,
        requests={"cpu": cpu} | (slice_of(gb) if gb else {}),
        labels={"muster.dev/queue": team} | (labels or {}),
        annotations={f"muster.dev/{key}": value for key, value in (settings or {}).items()},
        **spec,
    )


def several(prefix, team, count, **options):
    """Plain pods called prefix0, prefix1 and so on."""
    return [work(f"{prefix}{number}", team, **options) for number in range(count)]


def members(name, team, count, gpus=1, *, labels=None, **options):
    labels = {"muster.dev/queue": team} | (labels or {})
    return gang(name, [gpus] * count, requests={"cpu": 1}, labels=labels, **options)


def foreign(name, node, gpus=1):
    return pod(name, gpus, scheduler="other", nodeName=node)


def on(node):
    """The keywords that keep a pod to one node."""
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def arrive(core, *manifests, after=10):
    core.wait(after)
    core.add(*manifests)


def outcome(core):
    """Who was evicted and who runs, each as sorted names with spaces between."""
    assert core.missed_wake_ups() == []
    return " ".join(sorted(core.released)), " ".join(sorted(core.bound))


def initials(core):
    """As `outcome`, with only each name's first letter, for when equal pods would do."""
    return tuple("".join(name[0] for name in names.split()) for names in outcome(core))
