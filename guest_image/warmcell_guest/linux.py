"""The system calls that Python's standard library lacks."""

import ctypes
import fcntl
import os
import socket
import struct

from warmcell_guest import seccomp

MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT, MS_NOATIME, MS_BIND = 2, 4, 8, 32, 1024, 4096

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, name: str | None = None) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), name)
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
    _checked(_libc.mount(*arguments), target)


def open_beneath(folder: int, path: str, flags: int) -> int:
    """Open `path` relative to `folder`, failing if `..` or a link would lead out of it."""
    openat2, resolve_beneath = 437, 8
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, resolve_beneath)
    return _checked(_libc.syscall(openat2, folder, os.fsencode(path), how, ctypes.c_size_t(len(how))), path)


def write_back(file: int) -> None:
    """Wait until the file's pages are clean. Unlike fsync, this does not make the host flush its disk."""
    wait_write_and_wait = 7
    _checked(_libc.sync_file_range(file, ctypes.c_long(0), ctypes.c_long(0), wait_write_and_wait))


def access_files_as(user: int) -> None:
    _libc.setfsgid(user)
    _libc.setfsuid(user)


def reseed(urandom: int, entropy: bytes) -> None:
    """Credit `entropy` and rekey the kernel's generator now; a plain write would only mix it in."""
    add_entropy, reseed_generator = 0x40085203, 0x5207
    fcntl.ioctl(urandom, add_entropy, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
    fcntl.ioctl(urandom, reseed_generator)


def bring_up_loopback() -> None:
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def _prctl(option: int, *arguments: int) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:4])))


def give_up_privileges(user: int) -> None:
    """Become `user` for good: no capabilities, no way to gain any, and the seccomp filter."""
    set_seccomp, drop_from_bounding_set, set_no_new_privileges, filter_mode = 22, 24, 38, 2
    with open("/proc/sys/kernel/cap_last_cap") as last:
        for capability in range(int(last.read()) + 1):
            _prctl(drop_from_bounding_set, capability)
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    _prctl(set_no_new_privileges, 1)
    code = seccomp.program()
    instructions = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // seccomp.INSTRUCTION.size, ctypes.addressof(instructions))
    program = ctypes.create_string_buffer(header)
    _prctl(set_seccomp, filter_mode, ctypes.addressof(program))
