"""The only requirements that a caller or a cell may give the host: a name, extras and versions."""

import re

MAX_PACKAGES = 64  # in one request
MAX_LENGTH = 200  # of one

NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
_VERSION = r"[0-9][A-Za-z0-9.!+]*"
_CLAUSE = rf"(?:[=!~]=|[<>]=?) *{_VERSION}\*?"
_REQUIREMENT = re.compile(rf"({NAME}) *(\[ *{NAME}(?: *, *{NAME})* *\])? *({_CLAUSE}(?: *, *{_CLAUSE})*)?")
ARCHIVE = re.compile(r".*\.(whl|zip|tar|tgz|tbz|txz|tlz|gz|bz2|xz|zst|lz|lzma)", re.IGNORECASE)
_PIN = re.compile(rf"{NAME}=={_VERSION}")


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def parse(text: str) -> tuple[str, str] | None:
    """Its name and all of it, both normalised; or None. No installer can read that as a path or an option."""
    match = _REQUIREMENT.fullmatch(text.strip(" ")) if len(text) <= MAX_LENGTH else None
    if not match or ARCHIVE.fullmatch(match[1]) or ARCHIVE.fullmatch(match[0]):
        return None
    name = normalise(match[1])
    return name, f"{name}{normalise(match[2] or '')}{match[3] or ''}".replace(" ", "")


def is_pin(name: str, version: str) -> bool:
    return len(name + version) < MAX_LENGTH and bool(_PIN.fullmatch(f"{name}=={version}"))
