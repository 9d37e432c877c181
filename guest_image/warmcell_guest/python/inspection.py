"""What a build, or the saving of a state, looks for in the kernel process. A build's functions print JSON."""

import contextlib
import gc
import hashlib
import itertools
import json
import os
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from warmcell_guest.shared.calls import Hazards

_HISTORY = re.compile(r"_+(i+|i?\d+)?")  # IPython's names for earlier cells and their values
_SECRET_NAME = re.compile(
    r"(^|_)(secret|token|passw(or)?d|credentials?|(api|access|private)_?key)(_key)?$", re.IGNORECASE
)
_SECRET_VALUE = re.compile(
    r"sk-[\w-]{20}|AKIA[0-9A-Z]{16}|gh[pos]_\w{20}|xox[bp]-|-----BEGIN [A-Z ]*PRIVATE KEY|\w+://[^/\s:]+:[^/\s@]+@"
)
_MAX_NAMES, _MAX_NAME, _MAX_DEPTH = 20, 200, 6
_MAX_LEVEL = 200_000  # objects. The user's data may have many more


def secrets(namespace: dict[str, Any], modules: list[str]) -> None:
    print(json.dumps(_secrets(namespace, modules)))


def hazards(namespace: dict[str, Any]) -> Hazards:
    """The template's own generators are frozen, and so not seen here. Its build has checked them."""
    numpy_random, names = sys.modules.get("numpy.random"), vars(tempfile)["_name_sequence"]
    renewed = [random._inst, names and names.rng, numpy_random and numpy_random.get_bit_generator()]
    unique = set(map(id, renewed))
    shared = [found for found, _ in _generators() if id(found) not in unique]
    return Hazards(generators=_names(shared, "", namespace)[:_MAX_NAMES], secrets=_secrets(namespace, []))


def _secrets(namespace: dict[str, Any], modules: list[str]) -> list[str]:
    """The names of variables that look like secrets."""
    places = {
        "": namespace,
        "$": dict(os.environ),
        **{f"{name}.": vars(sys.modules[name]) for name in modules},
    }
    found = [
        prefix + name
        for prefix, variables in places.items()
        for name, value in list(variables.items())
        if isinstance(value, str) and len(value) >= 8 and not _HISTORY.fullmatch(name)
        if _SECRET_NAME.search(name) or _SECRET_VALUE.match(value)
    ]
    return [name[:_MAX_NAME] for name in found[:_MAX_NAMES]]


def generators() -> None:
    """A digest of each random generator's state, by its address. For a clone that is then thrown away."""
    gc.unfreeze()
    print(
        json.dumps(
            {
                id(found): hashlib.sha256(repr(state).encode()).hexdigest()[:12]
                for found, state in _generators()
            }
        )
    )


def name_generators(addresses: list[int]) -> None:
    wanted = [found for found, _ in _generators() if id(found) in addresses]
    namespace = sys.modules["warmcell_guest.python.hooks"]._namespace
    print(json.dumps(_names(wanted, "the `ready` hook's ", namespace)))


def _names(wanted: list[object], prefix: str, namespace: dict[str, Any]) -> list[str]:
    """Breadth first, so that each gets its shortest name: from the namespace, or else from a module."""
    names = dict.fromkeys(map(id, wanted), "")
    modules: list[tuple[str, object]] = [one for one in list(sys.modules.items()) if one[0] != "__main__"]
    variables = [
        (prefix + name, value) for name, value in list(namespace.items()) if not _HISTORY.fullmatch(name)
    ]
    seen = {id(module) for _, module in modules}
    for level in ([one for one in variables if id(one[1]) not in seen], modules):
        for _ in range(_MAX_DEPTH):
            for name, value in level:
                seen.add(id(value))
                if names.get(id(value)) == "":
                    names[id(value)] = name.removesuffix(".bit_generator")[:_MAX_NAME]
            if all(names.values()):
                break
            members = (one for name, value in level for one in _members(name, value))
            leading_on = (one for one in members if gc.is_tracked(one[1]) and id(one[1]) not in seen)
            level = list(itertools.islice(leading_on, _MAX_LEVEL))
    return sorted({names[id(found)] or f"an unnamed {type(found).__name__}" for found in wanted})


def _generators() -> Iterator[tuple[object, object]]:
    kinds = (random.Random, getattr(sys.modules.get("numpy.random"), "BitGenerator", random.Random))
    for found in [found for found in gc.get_objects() if issubclass(type(found), kinds)]:
        with contextlib.suppress(NotImplementedError):  # SystemRandom has no state
            yield found, found.getstate() if isinstance(found, random.Random) else found.state


def _members(name: str, value: Any) -> list[tuple[str, object]]:
    with contextlib.suppress(Exception):
        if type(value).__name__ in ("Generator", "RandomState"):
            return [(f"{name}.bit_generator", value._bit_generator)]
        if type(value) is dict:
            return [(f"{name}[{key!r}]", item) for key, item in itertools.islice(value.items(), 1000)]
        if type(value) in (list, tuple):
            return [(f"{name}[{index}]", item) for index, item in enumerate(value[:100])]
        return [(f"{name}.{key}", item) for key, item in object.__getattribute__(value, "__dict__").items()]
    return []
