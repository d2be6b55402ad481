"""What jobctl knows of a pickled object without loading it: the classes that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jobctl.model import Call, Opaque


class PickledName(NamedTuple):
    """A class or function that loading a pickle would look up."""

    module: str  # for a Django model, the label of its app
    attribute: str  # it has dots where it is nested
    is_django_model: bool = False

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"


@dataclass(frozen=True, slots=True, eq=False)
class PickledObject(Opaque):
    """An Opaque from a pickle. It equals any Opaque of the same type name."""

    # Those of the whole pickle, since a worker loads all of it or none.
    names: frozenset[PickledName] = field(default=frozenset(), repr=False)
    is_instance: bool = True  # and not a class or function itself

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.type_name == self.type_name

    def __hash__(self) -> int:
        return hash((self.type_name,))


@dataclass(slots=True, kw_only=True)
class MethodCall(Call):
    """A call of a method, on a class or an instance that is pickled beside the arguments."""

    owner: PickledObject


def opaques_in(value: object) -> Iterator[Opaque]:
    """Yield each Opaque in a value, at any depth."""
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, Opaque):
            yield each
        elif isinstance(each, dict):
            pending += (*each, *each.values())
        elif isinstance(each, list | tuple | set | frozenset):
            pending += each


def pickled_names(call: Call) -> frozenset[PickledName] | None:
    """Return what the pickle of a call names, or None if its objects are from no pickle."""
    if isinstance(call, MethodCall):
        return call.owner.names
    first = next(opaques_in((call.args, call.kwargs)), None)
    return first.names if isinstance(first, PickledObject) else None
