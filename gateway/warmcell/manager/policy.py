"""What a kernel may ask for, within the operator's settings."""

from warmcell.bundle.records import Policy
from warmcell.errors import InvalidInput
from warmcell.models import PolicyOptions
from warmcell.settings import Settings


def grant(settings: Settings, options: PolicyOptions, inherited: Policy | None = None) -> Policy:
    """The policy that `options` ask for. Each setting is both the default and the most that can be had."""
    granted = []
    for name in Policy.__struct_fields__:
        bound, asked = getattr(settings, name), getattr(options, name)
        if asked is not None and bound and not 0 < asked <= bound:
            raise InvalidInput(
                f"on this gateway `{name}` must be over 0 and at most {bound:g}, not {asked:g}"
            )
        granted.append(getattr(inherited or settings, name) if asked is None else asked)
    return Policy(*granted)
