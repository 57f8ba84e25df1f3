"""One expression, ready to be evaluated on devices."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings
from google.protobuf.message import DecodeError

from muster.model import limits
from muster.model.errors import InputError
from muster_plugins.devices.cel import library
from muster_plugins.devices.cel.analysis import Analysis
from muster_plugins.devices.cel.syntax import Envelope
from muster_plugins.devices.entries import Attribute, Device

_LONGEST_COMPLAINT = 200
_STATUS_CODES = re.compile(r"^[A-Z_]+: (ERROR: <input>:)?| \[[A-Z_]+\]$")


@cache
def _environment() -> cel.Env:
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(
        variables={"device": cel.Type.DYN}, extensions=extensions, functions=library.declarations()
    )


class Program:
    def __init__(self, expression: str) -> None:
        limits.SELECTOR_LENGTH.check(len(expression))
        try:
            # The API server has checked the types, and doing so can take exponential time.
            parsed = _environment().compile(expression, disable_check=True)
            tree = Envelope.FromString(parsed.serialize())
            analysis = Analysis(tree.parsed.expr)
            self._compiled = _environment().deserialize(tree.SerializeToString())
        except (DecodeError, RecursionError) as error:
            raise InputError("it is nested too deeply") from error
        except RuntimeError as error:
            raise InputError(_complaint(error)) from error
        self.reads, self.cost = analysis.reads, analysis.cost

    def evaluate(self, device: Device) -> bool | str:
        """The result, or what went wrong."""
        driver = device.id.driver
        attributes = {name: _attribute(each) for name, each in device.attributes.items()}
        capacity = {name: library.quantity_of(each.value) for name, each in device.capacity.items()}
        fields = {
            "driver": driver,
            "allowMultipleAllocations": device.shareable,
            "attributes": _by_domain(attributes, driver),
            "capacity": _by_domain(capacity, driver),
        }
        try:
            result = self._compiled.eval(data={"device": fields})
            if result.type() == cel.Type.ERROR:
                return _complaint(result.value())
            return bool(result.value()) if result.type() == cel.Type.BOOL else "it gives no bool"
        except (RuntimeError, UnicodeError) as error:
            return _complaint(error)


def _attribute(attribute: Attribute) -> object:
    if attribute.version is not None:
        return library.version_of(attribute.version)
    values = attribute.string, attribute.int, attribute.bool
    return next((each for each in values if each is not None), None)


def _by_domain(values: Mapping[str, object], driver: str) -> dict[str, Any]:
    domains: dict[str, dict[str, object]] = {}
    # A name with its domain overrides the same without, as in `Device.attribute`.
    for qualified in sorted(values, key=lambda name: "/" in name):
        domain, _, name = qualified.rpartition("/")
        domains.setdefault(domain or driver, {})[name] = values[qualified]
    return domains


def _complaint(error: object) -> str:
    return _STATUS_CODES.sub("", str(error).partition("\n")[0])[:_LONGEST_COMPLAINT]
