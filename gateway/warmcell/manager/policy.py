"""When a kernel is suspended, and when it is removed."""

import math
from typing import Self

import msgspec

from warmcell.errors import InvalidInput
from warmcell.models import PolicyOptions
from warmcell.settings import Settings


class Policy(msgspec.Struct, frozen=True):
    """In seconds, where 0 is never."""

    idle_suspend: float
    suspended_ttl: float
    max_lifetime: float

    @classmethod
    def grant(cls, settings: Settings, options: PolicyOptions, inherited: Self | None = None) -> Self:
        """Each of the operator's settings is both the default and the most that can be had."""
        granted = []
        for name in cls.__struct_fields__:
            bound, wish = getattr(settings, name), getattr(options, name)
            if wish is not None and bound and not 0 < wish <= bound:
                raise InvalidInput(
                    f"on this gateway `{name}` must be over 0 and at most {bound:g}, not {wish:g}"
                )
            granted.append(getattr(inherited or settings, name) if wish is None else wish)
        return cls(*granted)

    def expiry(self, created: float, asleep_since: float | None) -> float:
        """As a Unix time, or infinity."""
        of_age = created + (self.max_lifetime or math.inf)
        return min(of_age, (asleep_since or math.inf) + (self.suspended_ttl or math.inf))
