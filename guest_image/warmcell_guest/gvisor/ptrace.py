"""Stops another process, reads its memory and makes system calls in its name, with ptrace on x86-64."""

import contextlib
import ctypes
import mmap
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from warmcell_guest.agent import linux

_GET_REGISTERS, _SET_REGISTERS, _ATTACH, _DETACH, _UNTIL_SYSTEM_CALL = 12, 13, 16, 17, 24
_ALL_THREADS = 0x40000000
_OPEN, _CLOSE, _SEEK, _MAP, _CONTROL, _DUPLICATE = 2, 3, 8, 9, 72, 292
_GET_DESCRIPTOR_FLAGS, _FIXED = 1, 0x10
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}

_SYSCALL = b"\x0f\x05"
_TO_BE_RESTARTED = (-512, -513, -514, -516)  # what an interrupted call holds, and no program ever sees
_FREE_STACK = 8192  # this far below its top, a stack holds nothing that is in use

Registers = ctypes.c_long * 27  # struct user_regs_struct
_RAX, _ORIGINAL_RAX, _RIP, _RSP = 10, 15, 16, 19
_ARGUMENTS = (14, 13, 12, 7, 9, 8)


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._registers = self._get_registers()
        if self._registers[_RAX] in _TO_BE_RESTARTED:
            self._registers[_RIP] -= len(_SYSCALL)
            self._registers[_RAX] = self._registers[_ORIGINAL_RAX]
        span = re.findall(
            r"^(\w+)-(\w+) r-x.*/libc\.so", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE
        )[0]
        start, end = (int(address, 16) for address in span)
        self._syscall = start + self.read(start, end - start).index(_SYSCALL)

    def read(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        linux.copy_memory(self.pid, address, buffer, outward=False)
        return buffer.raw

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[int]:
        address = self._registers[_RSP] - _FREE_STACK
        linux.copy_memory(self.pid, address, ctypes.create_string_buffer(os.fsencode(path)), outward=True)
        descriptor = self._call(_OPEN, address, os.O_RDONLY)
        yield descriptor
        self._call(_CLOSE, descriptor)

    def reopen(self, descriptor: int, path: str) -> None:
        with self.opened(path) as new:
            self._call(_SEEK, new, self._call(_SEEK, descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            closes_on_exec = self._call(_CONTROL, descriptor, _GET_DESCRIPTOR_FLAGS)
            self._call(_DUPLICATE, new, descriptor, os.O_CLOEXEC * closes_on_exec)

    def map(self, start: int, end: int, mode: str, descriptor: int, offset: int) -> None:
        protection = sum(_PROTECTIONS.get(letter, 0) for letter in mode)
        sharing = mmap.MAP_SHARED if "s" in mode else mmap.MAP_PRIVATE
        self._call(_MAP, start, end - start, protection, sharing | _FIXED, descriptor, offset)

    def put_back(self) -> None:
        linux.ptrace(_SET_REGISTERS, self.pid, ctypes.addressof(self._registers))

    def _call(self, number: int, *arguments: int) -> int:
        registers = Registers(*self._registers)
        registers[_RIP], registers[_RAX] = self._syscall, number
        for place, argument in zip(_ARGUMENTS, arguments, strict=False):
            registers[place] = argument
        linux.ptrace(_SET_REGISTERS, self.pid, ctypes.addressof(registers))
        for _ in ("entry", "exit"):
            linux.ptrace(_UNTIL_SYSTEM_CALL, self.pid)
            while os.WSTOPSIG(os.waitpid(self.pid, _ALL_THREADS)[1]) != signal.SIGTRAP:
                linux.ptrace(_UNTIL_SYSTEM_CALL, self.pid)
        result = self._get_registers()[_RAX]
        if -4096 < result < 0:
            raise OSError(-result, os.strerror(-result))
        return int(result)

    def _get_registers(self) -> "ctypes.Array[ctypes.c_long]":
        registers = Registers()
        linux.ptrace(_GET_REGISTERS, self.pid, ctypes.addressof(registers))
        return registers


@contextlib.contextmanager
def stopped(pid: int) -> Iterator[Process]:
    """With all of its threads."""
    with contextlib.ExitStack() as stack:
        held: set[int] = set()
        while others := set(map(int, os.listdir(f"/proc/{pid}/task"))) - held:
            for thread in others:
                with contextlib.suppress(ProcessLookupError):
                    linux.ptrace(_ATTACH, thread)
                    os.waitpid(thread, _ALL_THREADS)
                    stack.callback(linux.ptrace, _DETACH, thread)
            held |= others
        process = Process(pid)
        stack.callback(process.put_back)
        yield process
