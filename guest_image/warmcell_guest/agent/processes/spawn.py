"""Starts a command as the user, under the kernel's filter and in its cgroup, without waiting for it."""

import contextlib
import fcntl
import json
import os
import signal
import struct
import termios
from typing import NamedTuple, NoReturn

from warmcell_guest.agent import linux
from warmcell_guest.agent.cgroup import Group
from warmcell_guest.agent.system import USER
from warmcell_guest.agent.workload import ENVIRONMENT
from warmcell_guest.shared.calls import STDERR, STDOUT
from warmcell_guest.shared.paths import KERNEL_ENVIRONMENT


class Child(NamedTuple):
    """A process, and our ends of its pipes or its terminal. None of them blocks."""

    pid: int
    stdin: int | None
    outputs: dict[int, int]  # the channel of each descriptor
    report: int  # reads as empty once bash is running, or else as the JSON [errno, cause]


def spawn(
    group: Group, command: str, cwd: str, env: dict[str, str], *, stdin: bool, terminal: list[int] | None
) -> Child:
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        if terminal:
            master, slave = _own(os.openpty(), ours, theirs)
            set_size(master, *terminal)
            writer, outputs, stdio = os.dup(master), {master: STDOUT}, [slave] * 3
            ours.callback(os.close, writer)
        else:
            reader, writer = _own(os.pipe(), theirs, ours if stdin else theirs)
            (out, their_out), (err, their_err) = (_own(os.pipe(), ours, theirs) for _ in range(2))
            outputs, stdio = {out: STDOUT, err: STDERR}, [reader, their_out, their_err]
        report, their_report = _own(os.pipe(), ours, theirs)
        for descriptor in stdio:
            os.fchown(descriptor, USER, USER)  # or the command could not open /dev/stdout
        for descriptor in (writer, report, *outputs):
            os.set_blocking(descriptor, False)
        pid = os.fork()
        if pid == 0:
            defaults = {"TERM": "xterm-256color"} if terminal else {"PYTHONUNBUFFERED": "1"}
            _become(group, command, cwd, defaults | env, stdio, their_report)
        ours.pop_all()
    return Child(pid, writer if stdin or terminal else None, outputs, report)


def set_size(terminal: int, columns: int, rows: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _own(pair: tuple[int, int], *owners: contextlib.ExitStack) -> tuple[int, int]:
    for descriptor, owner in zip(pair, owners, strict=True):
        owner.callback(os.close, descriptor)
    return pair


def _become(
    group: Group, command: str, cwd: str, env: dict[str, str], stdio: list[int], report: int
) -> NoReturn:
    step = "start a process"
    try:
        group.join()
        os.setsid()  # so that an interrupt of a cell does not reach it
        for target, descriptor in enumerate(stdio):
            os.dup2(descriptor, target)
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.closerange(3, report)
        os.closerange(report + 1, os.sysconf("SC_OPEN_MAX"))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
            signal.signal(number, signal.SIG_DFL)
        linux.give_up_privileges(USER)
        step = f"enter {cwd}"
        os.chdir(cwd)
        step = "run the command"
        os.execve("/bin/bash", ["bash", "-c", command], _kernels_environment() | env)
    except Exception as error:
        cause = f"cannot {step}: {getattr(error, 'strerror', None) or error}"
        os.write(report, json.dumps([getattr(error, "errno", None), cause[-500:]]).encode())
    finally:
        os._exit(127)


def _kernels_environment() -> dict[str, str]:
    """The file is the user's, so it is read only with the user's rights."""
    with contextlib.suppress(OSError, ValueError, TypeError), open(KERNEL_ENVIRONMENT, "rb") as file:
        return dict(json.load(file))
    return ENVIRONMENT
