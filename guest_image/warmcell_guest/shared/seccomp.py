"""Seccomp filters for x86-64, as classic BPF: one for the user's code, and those of the host's jails.

They are assembled here because libseccomp would have to be installed on the host and in every image.
"""

import errno
import struct
from collections.abc import Iterable

# Not EPERM, so that a refusal by the filter can be told from the mere lack of a capability.
REFUSED = errno.EACCES

FORBIDDEN = {
    # mounts
    "pivot_root": 155, "chroot": 161, "mount": 165, "umount2": 166, "open_tree": 428, "move_mount": 429,
    "fsopen": 430, "fsconfig": 431, "fsmount": 432, "fspick": 433, "mount_setattr": 442,
    # namespaces
    "unshare": 272, "setns": 308,
    # code in the kernel
    "init_module": 175, "delete_module": 176, "finit_module": 313, "kexec_load": 246,
    "kexec_file_load": 320, "bpf": 321, "perf_event_open": 298,
    # other processes
    "ptrace": 101, "process_vm_readv": 310, "process_vm_writev": 311, "pidfd_getfd": 438,
    # large attack surfaces; io_uring could also open a socket behind the filter's back
    "userfaultfd": 323, "io_uring_setup": 425, "add_key": 248, "request_key": 249, "keyctl": 250,
    "open_by_handle_at": 304,
}  # fmt: skip
_CHOWN = {"chown": 92, "fchown": 93, "lchown": 94, "fchownat": 260}
_CHMOD = {  # an ACL, which is an extended attribute, sets a mode too
    "chmod": 90, "fchmod": 91, "fchmodat": 268, "fchmodat2": 452,
    "setxattr": 188, "lsetxattr": 189, "fsetxattr": 190, "setxattrat": 463,
}  # fmt: skip
_SOCKET, _CLONE, _CLONE3 = 41, 56, 435
_AF_VSOCK = 40
_NEW_NAMESPACE_FLAGS = 0x7E020000
_X86_64, _X32_BIT = 0xC000003E, 0x40000000

_LOAD, _IF_EQUAL, _IF_OVER, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
INSTRUCTION = struct.Struct("=HBBI")


def _op(code: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return INSTRUCTION.pack(code, skip_if_true, skip_if_false, value)


def _answer(numbers: Iterable[int], error: int) -> bytes:
    return b"".join(_op(_IF_EQUAL, n, skip_if_false=1) + _op(_RETURN, _ERRNO | error) for n in numbers)


def _refuse_by_argument(number: int, test: int, value: int) -> bytes:
    return (
        _op(_IF_EQUAL, number, skip_if_false=4)
        + _op(_LOAD, _FIRST_ARGUMENT)
        + _op(test, value, skip_if_false=1)
        + _op(_RETURN, _ERRNO | REFUSED)
        + _op(_RETURN, _ALLOW)
    )


def program(*, pretend_chown: bool = False, allow_ptrace: bool = False, refuse_chmod: bool = False) -> bytes:
    """The filter. With `pretend_chown`, dpkg can run in a namespace that has only one user."""
    return b"".join(
        [
            # The 32-bit entry points number their calls differently, so they are closed altogether.
            _op(_LOAD, _ARCHITECTURE),
            _op(_IF_EQUAL, _X86_64, skip_if_true=1),
            _op(_RETURN, _ERRNO | errno.ENOSYS),
            _op(_LOAD, _NUMBER),
            _op(_IF_ANY_BIT, _X32_BIT, skip_if_false=1),
            _op(_RETURN, _ERRNO | errno.ENOSYS),
            _answer(_CHMOD.values() if refuse_chmod else [], REFUSED),
            # Only for speed: gVisor runs the filter on 2,000 numbers for each thread that it restores.
            _op(_IF_OVER, max(_CLONE3, *FORBIDDEN.values(), *_CHOWN.values()), skip_if_false=1),
            _op(_RETURN, _ALLOW),
            _answer(
                (number for name, number in FORBIDDEN.items() if not (allow_ptrace and name == "ptrace")),
                REFUSED,
            ),
            # A filter cannot read clone3's flags. On ENOSYS, libc falls back to clone.
            _answer([_CLONE3], errno.ENOSYS),
            _answer(_CHOWN.values() if pretend_chown else [], 0),
            _refuse_by_argument(_CLONE, _IF_ANY_BIT, _NEW_NAMESPACE_FLAGS),
            _refuse_by_argument(_SOCKET, _IF_EQUAL, _AF_VSOCK),
            _op(_RETURN, _ALLOW),
        ]
    )
