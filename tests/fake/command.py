"""`warmcell`, on the fake backend. Leading arguments such as server.app:HEADER_TIMEOUT=1 set constants."""

import importlib
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import fake
from warmcell.cli import main
from warmcell.machine import cgroup, jail


async def needs_no_jail():
    pass


fake.install()
jail.probe, cgroup.parents = needs_no_jail, dict
arguments = sys.argv[1:]
while "=" in arguments[0]:
    target, value = arguments.pop(0).split("=")
    module, name = target.split(":")
    setattr(importlib.import_module(f"warmcell.{module}"), name, json.loads(value))
main(arguments)
