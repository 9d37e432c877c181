"""Checks the SDK's arguments as a gateway would, so that a mistake is the same error with one or without."""

from typing import TypeVar

import msgspec

from warmcell.errors import InvalidInput

T = TypeVar("T")


def checked(shape: type[T], **fields: object) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=shape)
    except (msgspec.ValidationError, TypeError, UnicodeEncodeError) as error:
        raise InvalidInput(f"an argument is wrong: {error}") from None
