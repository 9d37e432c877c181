"""Runs a program that we do not trust: a VMM, or a package's install scripts.

It gets its own user, mount, pid, ipc, uts, cgroup and network namespaces, no capabilities, a seccomp
filter and only the environment and files that it is given. It dumps no core, and it dies with the thread
that started it.
"""

import asyncio
import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import socket
import stat
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from warmcell._util import aio, scratch, text, this_process
from warmcell.errors import BuildError, HostError, InvalidInput, is_shortage, on_host
from warmcell.machine import cgroup, refusals, rlimits
from warmcell.machine.cgroup import Cgroup, Limits
from warmcell.machine.refusals import refusal
from warmcell_guest.shared import seccomp

MAX_LOG = 64 * 1024

_FIRST_SPARE_USER = 0x7000_0000  # a range that systemd's allocation of user ids leaves unused
_NOBODY = 65534
_JAILED_USER = 1000
_OWN_DESCRIPTORS = "/descriptors"


@dataclasses.dataclass(frozen=True)
class Confinement:
    """What a jailed program can see. Mappings go from its path to the host's."""

    root: Path  # its /usr; for an installer, its whole root
    read_only: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    writable: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    descriptors: Sequence[int] = ()
    devices: Sequence[str] = ()
    tmpfs: Mapping[str, int] = dataclasses.field(default_factory=dict)  # folders in memory, and their sizes
    folders: Sequence[str] = ()  # that are there even if they are empty
    sealed: Mapping[str, int] = dataclasses.field(default_factory=dict)  # files in memory, by descriptor
    limits: Limits | None = None
    lowest_descriptor: int = 0  # that it may inherit, beside those that are named here
    may_trace: bool = False  # its own children, which are all that it can see
    installer: bool = False  # may change `root`, and takes itself for the root user

    @property
    def inherited(self) -> list[int]:
        return [*self.descriptors, *self.sealed.values()]

    @property
    def user(self) -> int:
        """Its user and group, inside."""
        return 0 if self.installer else _JAILED_USER


class Jail:
    pid: int  # the program's, as the host sees it

    def __init__(self, launcher: subprocess.Popen[bytes], gate: BinaryIO) -> None:
        # Until bubblewrap has made the jail, its child does not die with it. But it is in its group.
        scratch.kill_after_exit(launcher.pid)
        self._launcher = launcher
        self._gate = gate
        self._handle: int | None = None
        self._cgroup: Cgroup | None = None
        self._log = bytearray()
        self._ended = aio.spawn(self._attend())

    @classmethod
    async def start(cls, argv: Sequence[str], confinement: Confinement) -> Self:
        with on_host("start a jail"):
            return await cls._start(argv, confinement)

    @classmethod
    async def _start(cls, argv: Sequence[str], confinement: Confinement) -> Self:
        bwrap = refusals.bubblewrap()
        cgroup.parents()  # now: it rearranges our cgroup only while that holds just us and our children
        scratch.start_cleaner()
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:
                info, info_end = pipe(ours, theirs)
                gate_end, gate_pipe = os.pipe()
                theirs.callback(os.close, gate_end)
                gate = ours.enter_context(open(gate_pipe, "wb", buffering=0))
                # As root, bubblewrap leaves this one open in the program.
                gate_end = fcntl.fcntl(gate_end, fcntl.F_DUPFD_CLOEXEC, confinement.lowest_descriptor)
                theirs.callback(os.close, gate_end)
                rules, rules_end = pipe(theirs, theirs)
                options_end, options_pipe = os.pipe()
                theirs.callback(os.close, options_end)
                to_bwrap = ours.enter_context(open(options_pipe, "wb"))
                os.write(
                    rules_end,
                    seccomp.program(
                        pretend_chown=confinement.installer,
                        allow_ptrace=confinement.may_trace,
                        refuse_chmod=bool(confinement.sealed),  # no seal covers a file's mode
                    ),
                )
                options = ["--info-fd", str(info_end), "--seccomp", str(rules)]
                options += ["--userns-block-fd" if _is_root() else "--block-fd", str(gate_end)]
                options += _options(confinement)
                launcher = subprocess.Popen(
                    [bwrap, "--args", str(options_end), "--", *_wrappers(confinement), *argv],
                    pass_fds=[options_end, info_end, gate_end, rules, *confinement.inherited],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={},
                    umask=0o022,
                    start_new_session=True,  # Ctrl-C in our terminal is for us
                )
            jail = cls(launcher, gate)
            try:
                try:
                    rlimits.impose(launcher.pid)
                except PermissionError as error:
                    raise refusal(f"its limits cannot be set; {bwrap} may be setuid") from error
                # Only now, when it would be cleaned up after us. With no options it has nothing to run.
                with contextlib.suppress(BrokenPipeError), to_bwrap:
                    to_bwrap.write(b"".join(os.fsencode(option) + b"\0" for option in options))
                await aio.uninterrupted(jail._confine(info, confinement))
                with contextlib.suppress(BrokenPipeError):
                    gate.write(b"go")
            except BaseException:
                await jail.kill()
                raise
        return jail

    @property
    def ended(self) -> bool:
        return self._ended.done()

    @property
    def log(self) -> str:
        """The end of what the program has printed, which for a VMM includes the guest's console."""
        return text.escaped(self._log.decode(errors="replace").replace("\r\n", "\n"))

    def last_words(self, lines: int = 12) -> str:
        return "\n".join(line[:400] for line in self.log.strip().splitlines()[-lines:])

    async def wait(self) -> int:
        return await asyncio.shield(self._ended)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._handle is not None:
                signal.pidfd_send_signal(self._handle, number)

    async def kill(self) -> None:
        """Idempotent. When it returns, the program and all that it started are gone."""
        with contextlib.suppress(ProcessLookupError):
            if self._handle is not None:
                signal.pidfd_send_signal(self._handle, signal.SIGKILL)
            elif self._launcher.poll() is None:
                os.killpg(self._launcher.pid, signal.SIGKILL)
        self._gate.close()  # as root, the launcher itself waits there, and would never see its child die
        await aio.uninterrupted(self.wait())

    async def _confine(self, info: int, confinement: Confinement) -> None:
        """Finish the jail from outside, while bubblewrap waits at the gate."""
        report = b""
        while not report.endswith(b"}\n"):
            await aio.readable(info)
            more = os.read(info, 4096)
            if not more:
                await self.wait()
                raise refusal(self.last_words())
            report += more
        self.pid = json.loads(report)["child-pid"]
        try:
            self._handle = os.pidfd_open(self.pid)
            if _is_root():
                await aio.in_thread(_assign_user, self.pid, confinement)
        except OSError as error:
            await self.kill()
            if is_shortage(error):
                raise
            raise refusal(self.last_words() or str(error)) from error
        if confinement.limits:
            self._cgroup = Cgroup(self.pid)
            try:
                await aio.in_thread(self._cgroup.impose, confinement.limits)
            except OSError as error:
                await self.kill()
                if is_shortage(error):
                    raise
                if self.log:  # bubblewrap has given up, and so there was no process to cap
                    raise refusal(self.last_words()) from error
                raise HostError(f"cannot cap a VM ({error}); {cgroup.fix()}") from error

    async def _attend(self) -> int:
        assert self._launcher.stdout is not None
        with self._launcher.stdout as output:
            reader = asyncio.create_task(self._keep_log(output.fileno()))
            try:
                await self._wait_for_launcher()
            finally:
                reader.cancel()
                await asyncio.wait([reader])
            os.set_blocking(output.fileno(), False)
            self._note(output.read() or b"")
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None
        if self._cgroup:
            self._cgroup.remove()
        scratch.spare_after_exit(self._launcher.pid)
        return self._launcher.wait()

    async def _wait_for_launcher(self) -> None:
        try:
            handle = os.pidfd_open(self._launcher.pid)
        except OSError:  # descriptors are short, or it has been reaped
            while self._launcher.poll() is None:
                await asyncio.sleep(0.05)
            return
        try:
            await aio.readable(handle)
        finally:
            os.close(handle)

    async def _keep_log(self, output: int) -> None:
        while True:
            await aio.readable(output)
            data = os.read(output, MAX_LOG)
            if not data:
                return
            self._note(data)
            await asyncio.sleep(0.02)  # a flood waits in the pipe instead of taking our time

    def _note(self, data: bytes) -> None:
        self._log += data
        del self._log[:-MAX_LOG]


async def run(argv: Sequence[str], confinement: Confinement, name: str = "") -> None:
    """Run one step of a build. An error calls it `name`, or else by its program."""
    jail = await Jail.start(argv, confinement)
    try:
        code = await jail.wait()
        if code:
            if jail.log.startswith(refusals.PREFIXES):
                raise refusal(jail.last_words())
            name = name or Path(argv[0]).name
            raise BuildError(f"{name} failed with status {code}:\n{jail.last_words(25)}")
    finally:
        await jail.kill()


async def probe() -> None:
    """Raise HostError, with the fix, unless a jail can be made here."""
    await aio.in_thread(refusals.check_bubblewrap)
    await run(["/usr/bin/true"], host_programs())


def host_programs(read_only: Mapping[str, Path] = {}, **rest: Any) -> Confinement:
    """A confinement with the host's own /usr in it."""
    libraries = {name: Path(name) for name in ("/lib", "/lib64") if os.path.exists(name)}
    return Confinement(Path("/usr"), {**libraries, **read_only}, **rest)


def _is_root() -> bool:
    return os.geteuid() == 0


def pipe(
    reader_owner: contextlib.ExitStack, writer_owner: contextlib.ExitStack, *, capacity: int | None = None
) -> tuple[int, int]:
    reader, writer = os.pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    if capacity:
        with contextlib.suppress(OSError):  # a user may have only so much in pipes
            fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, capacity)
    return reader, writer


def socket_pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, int]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far).fileno()


def _options(confinement: Confinement) -> list[str]:
    arguments = ["--unshare-all", "--unshare-user", "--hostname", "jail", "--cap-drop", "ALL"]
    arguments += ["--die-with-parent", "--as-pid-1", "--new-session", "--chdir", "/"]
    if confinement.installer:
        arguments += ["--bind", str(confinement.root), "/"]
    else:
        arguments += ["--ro-bind", str(confinement.root), "/usr"]
        for name in ("bin", "sbin", "lib", "lib64"):
            if f"/{name}" not in confinement.read_only:
                arguments += ["--symlink", f"usr/{name}", f"/{name}"]
    arguments += ["--dev", "/dev"]
    for device in confinement.devices:
        arguments += ["--dev-bind", str(_open_to_all(device)) if _is_root() else device, device]
    for option, paths in (("--ro-bind", confinement.read_only), ("--bind", confinement.writable)):
        for inside, outside in paths.items():
            arguments += ["--dir", os.path.dirname(inside), option, str(outside), inside]
    for folder in confinement.folders:
        arguments += ["--dir", folder]
    if confinement.sealed:  # such a file cannot be mounted, but a program can open its own descriptor again
        arguments += ["--ro-bind", "/proc/self/fd", _OWN_DESCRIPTORS]
    for inside, descriptor in confinement.sealed.items():
        arguments += ["--symlink", f"{_OWN_DESCRIPTORS}/{descriptor}", inside]
    for folder, size in confinement.tmpfs.items():
        arguments += ["--perms", "0777", "--size", str(size), "--tmpfs", folder]
    arguments += ["--remount-ro", "/dev"]
    if not confinement.installer:
        arguments += ["--remount-ro", "/"]
    for name, value in confinement.env.items():
        arguments += ["--setenv", name, value]
    if _is_root():
        for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP"):
            arguments += ["--cap-add", capability]
    else:
        arguments += ["--uid", str(confinement.user), "--gid", str(confinement.user)]
    if any("\0" in argument for argument in arguments):  # it would begin another option
        raise InvalidInput("a jail's paths and environment cannot have a NUL in them")
    return arguments


def _wrappers(confinement: Confinement) -> list[str]:
    """What runs before the program. bubblewrap needs root to reach root's files, so setpriv gives it up."""
    setpriv = ["/usr/bin/setpriv", f"--reuid={confinement.user}", f"--regid={confinement.user}"]
    setpriv += ["--clear-groups", "--inh-caps=-all", "--bounding-set=-all", "--pdeathsig=keep", "--"]
    return [*(setpriv if _is_root() else []), "/usr/bin/env", "--unset=PWD"]


@this_process.cache
def _open_to_all(device: str) -> Path:
    """As root: a twin of a device, for jails' users, who are in no group. Its folder keeps others out."""
    try:
        folder = Path(tempfile.mkdtemp(dir="/dev", prefix="warmcell-"))  # elsewhere, devices may be forbidden
        scratch.remove_after_exit(folder)
        os.mknod(folder / "twin", stat.S_IFCHR, os.stat(device).st_rdev)
        (folder / "twin").chmod(0o666)
    except OSError as error:
        raise HostError(
            f"cannot give a jail {device} ({error}); run warmcell as a user in its group"
        ) from error
    return folder / "twin"


def _assign_user(pid: int, confinement: Confinement) -> None:
    """As root: give the jail a host user of its own, who owns what the jail may write and nothing else."""
    host_user = _FIRST_SPARE_USER + pid
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    if not any(first <= host_user < first + count for first, _, count in ranges):
        host_user = _NOBODY  # we are in a user namespace with few ids
    user, root = (0, 1) if confinement.installer else (_JAILED_USER, 0)
    for table in ("uid_map", "gid_map"):
        Path(f"/proc/{pid}/{table}").write_text(f"{user} {host_user} 1\n{root} 0 1\n")
    for path in [*confinement.writable.values(), *([confinement.root] if confinement.installer else [])]:
        os.chown(path, host_user, host_user)
        for folder, folders, files in os.walk(path):
            for name in folders + files:
                os.lchown(os.path.join(folder, name), host_user, host_user)
