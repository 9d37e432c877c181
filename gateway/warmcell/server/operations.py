"""What each route's methods declare about themselves: who may call, and what goes in and comes out."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

Method = TypeVar("Method", bound=Callable[..., Any])


class Access(enum.IntEnum):
    """Who may call a route. Each level includes those before it."""

    ANYONE = 0
    KERNEL = 1  # a token that was minted for one kernel
    OWNER = 2
    ADMIN = 3


class Place(enum.Enum):
    """Which of a cluster's workers must serve a route."""

    HOLDER = enum.auto()  # its kernel's, if it names one. A kernel with no holder is given one
    HOLDER_IF_ANY = enum.auto()
    ROOM = enum.auto()  # one with room for a new kernel
    ANYWHERE = enum.auto()  # the database has all that it needs


@dataclasses.dataclass(frozen=True)
class Operation:
    """One method of one route.

    In `takes` and `gives`, a type is JSON of that shape and a string is a media type.
    """

    summary: str
    access: Access
    action: str = ""  # its name in the audit log; what only looks at a model has none
    takes: object = None
    gives: tuple[object, ...] = ()
    status: int = 200
    query: type[msgspec.Struct] | None = None
    other_status: int | None = None  # that a success may have, with the same body
    place: Place = Place.HOLDER


def operation(
    summary: str,
    access: Access,
    *gives: object,
    status: int = 200,
    action: str = "",
    takes: object = None,
    query: type[msgspec.Struct] | None = None,
    other_status: int | None = None,
    place: Place = Place.HOLDER,
) -> Callable[[Method], Method]:
    def declare(method: Method) -> Method:
        vars(method)["operation"] = Operation(
            summary, access, action, takes, gives, status, query, other_status, place
        )
        return method

    return declare


def operations_of(handler: type) -> dict[str, Operation]:
    """By HTTP method. One that declares nothing is not served."""
    methods = {
        name: getattr(handler, name.lower(), None) for name in ("GET", "POST", "PUT", "PATCH", "DELETE")
    }
    return {
        name: vars(method)["operation"] for name, method in methods.items() if hasattr(method, "operation")
    }
