"""The base classes of what is in `calls`."""

import dataclasses
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform

from warmcell_guest.shared.wire import Capability

R = TypeVar("R")


@dataclass_transform(kw_only_default=True)
class Request:
    """A dataclass that is sent to the agent under its `wire_name`."""

    wire_name: ClassVar[str]
    needs: ClassVar[Capability | None]
    binary_fields: ClassVar[list[str]]

    def __init_subclass__(cls, name: str = "", needs: Capability | None = None) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, eq=False, repr=False, kw_only=True, match_args=False)
        cls.wire_name, cls.needs = name, needs
        cls.binary_fields = [field for field, kind in cls.__annotations__.items() if kind is bytes]

    def encode(self) -> tuple[dict[str, Any], list[bytes]]:
        """Its JSON object, and its binary parts."""
        arguments = {
            field: value
            for field, value in vars(self).items()
            if field not in self.binary_fields and value != getattr(type(self), field, dataclasses.MISSING)
        }
        parts = [getattr(self, field) for field in self.binary_fields]
        return {"call": self.wire_name, "args": arguments}, parts


class Call(Request, Generic[R]):
    """A request that is answered with an R."""


class StreamRequest(Request):
    """A request that a stream is opened with."""
