"""Fetches Python packages for a guest that is running already."""

import contextlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from warmcell._util import scratch, text
from warmcell.errors import InvalidInput, on_host
from warmcell.image import distributions, requirements, source_builds, uv_install
from warmcell.image.distributions import Distribution
from warmcell.image.images import Image
from warmcell_guest.shared.requirements import NAME, is_pin, normalise

log = logging.getLogger(__name__)

_WITH_EXTRAS = re.compile(rf"\s*({NAME}) *\[")


async def install(
    wanted: Sequence[str], target: Path, *, image: Image, present: Mapping[str, str]
) -> dict[str, str]:
    """Unpack into `target` what a guest of `image` lacks to have `wanted`, and return each one's version.

    `wanted` has names, with any extras, versions and markers; a URL, path or option is refused. `present`
    has the version of each package in the guest, and need not be trusted. One of those is replaced only if
    the request needs another version. `target` is empty or missing, and is left as `pip install --target`
    would leave it: scripts are in `bin`, and nothing is compiled. The names returned are normalized.

    Raises InvalidInput if nothing satisfies the request, and BuildError if a download or a build fails.
    """
    for requirement in wanted:
        if not requirements.is_by_name(requirement):
            raise InvalidInput(
                f"'{text.one_line(requirement, 200)}' is not a package's name and version, like 'polars>=1'. "
                "To install from a URL or a folder, list it in a recipe's requirements"
            )
    if not wanted:
        return {}
    home = image.root.home
    builder = source_builds.Builder(home, image.root.metadata.get("debian", ()), log.info)
    with on_host("fetch packages"):
        stubs = _describe(present, wanted, image)
        arguments = ["--", *(requirement.strip() for requirement in wanted)]
        added = await uv_install.run(arguments, target, home, build=builder.build, present=stubs)
        for one in added.values():
            if not (path := _note_path(home, one.name, one.version)).exists():
                scratch.write_whole(home, path, msgspec.json.encode(one))
    return {one.name: one.version for one in added.values()}


def _describe(present: Mapping[str, str], wanted: Sequence[str], image: Image) -> list[Distribution]:
    """What the guest has. We know what each requires only if we put it there."""
    in_image = distributions.of_root(image.root)
    with_extras = {normalise(match[1]) for match in map(_WITH_EXTRAS.match, wanted) if match}
    versions = {normalise(name): version for name, version in present.items() if is_pin(name, version)}
    stubs = []
    for name, version in versions.items():
        known = in_image.get(name)
        if not known or known.version != version:
            known = _noted(image.root.home, name, version)
        if known or name not in with_extras:  # or else it is fetched again, to learn its extras
            stubs.append(known or Distribution(name, version))
    return stubs


def _noted(home: Path, name: str, version: str) -> Distribution | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(_note_path(home, name, version).read_bytes(), type=Distribution)
    return None


def _note_path(home: Path, name: str, version: str) -> Path:
    return home / uv_install.CACHE / "installed" / f"{name}-{version}.json"
