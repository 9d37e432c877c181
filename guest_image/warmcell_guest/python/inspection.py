"""What a build looks for in the kernel process. Each function prints JSON."""

import contextlib
import gc
import hashlib
import json
import os
import random
import re
import sys
from collections.abc import Iterator
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|_)(secret|token|passw(or)?d|credentials?|(api|access|private)_?key)(_key)?$", re.IGNORECASE
)
_SECRET_VALUE = re.compile(
    r"sk-[\w-]{20}|AKIA[0-9A-Z]{16}|gh[pos]_\w{20}|xox[bp]-|-----BEGIN [A-Z ]*PRIVATE KEY|\w+://[^/\s:]+:[^/\s@]+@"
)


def secrets(namespace: dict[str, Any], modules: list[str]) -> None:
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
        if isinstance(value, str) and len(value) >= 8 and not re.fullmatch(r"_+(i+|i?\d+)?", name)
        if _SECRET_NAME.search(name) or _SECRET_VALUE.match(value)
    ]
    print(json.dumps(found[:20]))


def generators() -> None:
    """A digest of each random generator's state, by its address. For a clone that is then thrown away."""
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
    names = dict.fromkeys(map(id, wanted), "")
    # Breadth first from the modules, so that each gets its shortest name.
    level: list[tuple[str, object]] = [
        (name, module) for name, module in list(sys.modules.items()) if name != "__main__"
    ]
    level.insert(0, ("the `ready` hook's ", sys.modules["warmcell_guest.python.hooks"]._namespace))
    seen = {id(value) for _, value in level}
    for _ in range(5):
        level = [
            found for name, value in level for found in _members(name, value) if id(found[1]) not in seen
        ]
        for name, value in level:
            seen.add(id(value))
            if names.get(id(value)) == "":
                names[id(value)] = name.removesuffix(".bit_generator")
        if all(names.values()):
            break
    print(json.dumps(sorted({names[id(found)] or f"an unnamed {type(found).__name__}" for found in wanted})))


def _generators() -> Iterator[tuple[object, object]]:
    gc.unfreeze()
    kinds = (random.Random, getattr(sys.modules.get("numpy.random"), "BitGenerator", random.Random))
    for found in [found for found in gc.get_objects() if issubclass(type(found), kinds)]:
        with contextlib.suppress(NotImplementedError):  # SystemRandom has no state
            yield found, found.getstate() if isinstance(found, random.Random) else found.state


def _members(name: str, value: Any) -> list[tuple[str, object]]:
    with contextlib.suppress(Exception):
        if type(value).__name__ in ("Generator", "RandomState"):
            return [(f"{name}.bit_generator", value._bit_generator)]
        if type(value) is dict:
            return [
                (f"{name}{key}" if name.endswith(" ") else f"{name}[{key!r}]", item)
                for key, item in value.items()
            ]
        if type(value) in (list, tuple):
            return [(f"{name}[{index}]", item) for index, item in enumerate(value[:100])]
        return [(f"{name}.{key}", item) for key, item in object.__getattribute__(value, "__dict__").items()]
    return []
