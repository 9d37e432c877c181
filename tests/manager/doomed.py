"""warmcell, but once the file FLAG exists it is killed just before or just after a call.

doomed.py FLAG (before | after) MODULE:FUNCTION ARGUMENT...
"""

import inspect
import os
import pkgutil
import signal
import sys

from warmcell.cli import main

_, flag, when, target, *arguments = sys.argv
module, _, dotted = target.partition(":")
path, _, name = dotted.rpartition(".")
owner = pkgutil.resolve_name(f"{module}:{path}")
original = getattr(owner, name)


def die_if(moment):
    if moment == when and os.path.exists(flag):
        os.kill(os.getpid(), signal.SIGKILL)


def blocking(*args, **kwargs):
    die_if("before")
    result = original(*args, **kwargs)
    die_if("after")
    return result


async def awaited(*args, **kwargs):
    die_if("before")
    result = await original(*args, **kwargs)
    die_if("after")
    return result


setattr(owner, name, awaited if inspect.iscoroutinefunction(original) else blocking)
main(arguments)
