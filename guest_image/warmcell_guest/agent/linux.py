"""The system calls that Python's standard library lacks."""

import ctypes
import errno
import fcntl
import os
import socket
import struct

from warmcell_guest.common.libc import checked, libc
from warmcell_guest.shared import seccomp

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_NOATIME, MS_BIND, MS_REC = 32, 1024, 4096, 16384
INERT = MS_NOSUID | MS_NODEV | MS_NOATIME


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
    checked(libc.mount(*arguments), target)


def mount_fuse(target: str, flags: int) -> int:
    """Returns the descriptor to serve it on, opened with `flags`."""
    device = os.open("/dev/fuse", os.O_RDWR | flags)
    os.mkdir(target)
    mount(
        "share",
        target,
        "fuse",
        MS_NOSUID | MS_NODEV,
        f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other",
    )
    return device


def detach(target: str) -> None:
    """Unmount now, though the file system lasts until its last user has gone."""
    checked(libc.umount2(target.encode(), 2), target)


def pivot_root(new: str, place_for_old: str) -> None:
    """Every process that had the old root has the new one."""
    checked(libc.syscall(155, os.fsencode(new), os.fsencode(place_for_old)), new)


def add_partition(disk: str, number: int, start: int, length: int) -> str:
    """Returns its device. No table on the disk is read or written."""
    change_partitions, add = 0x1269, 1
    partition = ctypes.create_string_buffer(struct.pack("qqi132x", start, length, number))
    request = struct.pack("iiiP", add, 0, len(partition), ctypes.addressof(partition))
    with open(disk, "rb", buffering=0) as device:
        fcntl.ioctl(device, change_partitions, request)
    return f"{disk}{number}"


def page_out(process: int, start: int, end: int) -> None:
    """Free what a process, given by its pidfd, has mapped of a file between these addresses."""
    process_madvise, reclaim = 440, 21
    vector = (ctypes.c_size_t * 2)(start, end - start)
    checked(libc.syscall(process_madvise, process, vector, ctypes.c_size_t(1), reclaim, 0))


def write_all(file: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(file, memoryview(data)[written:], offset + written)


def act_as(user: int) -> None:
    """In this thread only, which is why it is not `os.seteuid`. It can go back to root."""
    set_user_ids, set_group_ids = 117, 119
    for call in (set_group_ids, set_user_ids) if user else (set_user_ids, set_group_ids):
        checked(libc.syscall(call, -1, user, -1))


def ptrace(request: int, pid: int, data: int = 0) -> None:
    checked(libc.ptrace(request, pid, None, ctypes.c_void_p(data)))


def copy_memory(pid: int, address: int, buffer: ctypes.Array[ctypes.c_char], *, outward: bool) -> None:
    """All of `buffer`, to or from another process."""
    vector, one = ctypes.c_size_t * 2, ctypes.c_size_t(1)
    ours, theirs = vector(ctypes.addressof(buffer), len(buffer)), vector(address, len(buffer))
    copy = libc.process_vm_writev if outward else libc.process_vm_readv
    if checked(copy(pid, ours, one, theirs, one, ctypes.c_size_t(0))) != len(buffer):
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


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
    checked(libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:4])))


def reuse_buffers() -> None:
    """Have malloc keep a few MiB. Fresh memory for each piece of a file costs more than copying it."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    for option, value in ((arena_max, 1), (mmap_threshold, 4 << 20), (trim_threshold, 12 << 20)):
        libc.mallopt(option, value)


def free_buffers() -> None:
    libc.malloc_trim(0)


def hide_memory() -> None:
    """From the other processes of this one's user, and from core dumps."""
    set_dumpable = 4
    _prctl(set_dumpable, 0)


def give_up_privileges(user: int) -> None:
    """Become `user` for good: no capabilities, no way to gain any, and the seccomp filter."""
    set_seccomp, drop_from_bounding_set, set_no_new_privileges, filter_mode = 22, 24, 38, 2
    for capability in range(64):
        try:
            _prctl(drop_from_bounding_set, capability)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that there is no such capability
                raise
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    _prctl(set_no_new_privileges, 1)
    code = seccomp.program()
    instructions = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // seccomp.INSTRUCTION.size, ctypes.addressof(instructions))
    program = ctypes.create_string_buffer(header)
    _prctl(set_seccomp, filter_mode, ctypes.addressof(program))
