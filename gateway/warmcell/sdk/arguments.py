"""Checks the SDK's arguments as a gateway would, so that a mistake is the same error with one or without."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from warmcell.errors import InvalidInput
from warmcell.models import NewKernel, PolicyOptions
from warmcell.protocol import kernelspec
from warmcell.settings import SIZES, Settings

T = TypeVar("T")


def checked(shape: type[T], **fields: object) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=shape)
    except (msgspec.ValidationError, TypeError, UnicodeEncodeError) as error:
        raise InvalidInput(f"an argument is wrong: {error}") from None


def new_kernel(settings: Settings, arguments: Mapping[str, object], **fields: object) -> NewKernel:
    """What to ask for. Doors and data aside, a gateway is sent only the settings among the `arguments`."""
    given = {name: getattr(settings, name) for name, value in arguments.items() if value is not None}
    sent = [*PolicyOptions.__struct_fields__, *(SIZES if settings.url or settings.start_from else ())]
    fields |= {name: given.pop(name) for name in sent if name in given}
    fields |= {"allow": settings.allow, "services": dict(settings.services)}
    fields |= {"datasets": settings.datasets, "start_from": settings.start_from}
    if settings.url and (local_only := ", ".join(sorted(set(given) - {"image", *fields}))):
        raise InvalidInput(f"{local_only} cannot be set on a gateway; its operator chooses that")
    if settings.start_from:  # which has its own image, unless the caller insists
        names_image = "image" in given
    else:
        names_image = bool(settings.url) and ("image" in given or settings.image != "default")
    return checked(NewKernel, name=kernelspec.name_for(settings.image) if names_image else None, **fields)
