"""Builders for the objects of `resource.k8s.io/v1`."""

API = "resource.k8s.io/v1"
DRIVER = "gpu.example.com"


def device(name, *, capacity=None, counters=None, fields=None, **attributes):
    """An attribute is a plain value or a mapping from its type. `counters` are by counter set."""
    kinds = {str: "string", int: "int", bool: "bool"}
    consumed = [{"counterSet": k, "counters": _values(v)} for k, v in (counters or {}).items()]
    return _set(
        name=name,
        attributes={
            key: value if isinstance(value, dict) else {kinds[type(value)]: value}
            for key, value in attributes.items()
        },
        capacity=_values(capacity or {}),
        consumesCounters=consumed,
        **fields or {},
    )


def resource_slice(name, devices, *, driver=DRIVER, pool=None, counters=None, **spec):
    """On the node of the same name, unless `spec` says who reaches it."""
    if not spec.keys() & {"nodeName", "nodeSelector", "allNodes", "perDeviceNodeSelection"}:
        spec["nodeName"] = name
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1} | (pool or {})
    shared = [{"name": key, "counters": _values(each)} for key, each in (counters or {}).items()]
    spec = _set(driver=driver, pool=pool, devices=devices, sharedCounters=shared, **spec)
    return resource("ResourceSlice", name, spec)


def device_class(name, *expressions, **spec):
    return resource("DeviceClass", name, _set(selectors=_selectors(expressions), **spec))


def wanted(count=1, *expressions, of="gpu", **fields):
    """An `exactly`, or an alternative. `count` may be "All"."""
    amount = {"allocationMode": "All"} if count == "All" else {"count": count}
    return _set(deviceClassName=of, selectors=_selectors(expressions), **amount, **fields)


def resource_claim(name, *requests, **devices):
    """The requests are called a, b and so on. A list holds the alternatives x0, x1 and so on."""
    listed = [
        {"name": letter, "exactly": each}
        if isinstance(each, dict)
        else {
            "name": letter,
            "firstAvailable": [{"name": f"x{n}", **option} for n, option in enumerate(each)],
        }
        for letter, each in zip("abcdefghijklmnopqrstuvwxyz", requests, strict=False)
    ]
    return resource("ResourceClaim", name, {"devices": _set(requests=listed, **devices)})


def taint_rule(name, taint, selector):
    spec = {"taint": taint, "deviceSelector": selector}
    return resource("DeviceTaintRule", name, spec) | {"apiVersion": f"{API}alpha3"}


def opaque(driver=DRIVER, **parameters):
    return {"opaque": {"driver": driver, "parameters": parameters}}


def resource(kind, name, spec, **metadata):
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def _selectors(expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def _values(amounts):
    return {k: v if isinstance(v, dict) else {"value": str(v)} for k, v in amounts.items()}


def _set(**fields):
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
