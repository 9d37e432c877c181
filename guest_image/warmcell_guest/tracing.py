"""Stops another process, reads its memory and makes system calls in its name, with ptrace on x86-64."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator

from warmcell_guest import linux

_GET_REGISTERS, _SET_REGISTERS, _ATTACH, _DETACH, _UNTIL_SYSTEM_CALL = 12, 13, 16, 17, 24
_ALL_THREADS = 0x40000000
_SYSCALL = b"\x0f\x05"
_TO_BE_RESTARTED = (-512, -513, -514, -516)  # what an interrupted call holds, and no program ever sees

Registers = ctypes.c_long * 27  # struct user_regs_struct
_RAX, _ORIGINAL_RAX, _RIP = 10, 15, 16
_ARGUMENTS = (14, 13, 12, 7, 9, 8)


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._registers = self._get_registers()
        if self._registers[_RAX] not in _TO_BE_RESTARTED:
            raise BlockingIOError(f"process {pid} is not idle")
        # It is just past the instruction that it was waiting in, which every call of ours runs again.
        self._registers[_RIP] -= len(_SYSCALL)
        self._registers[_RAX] = self._registers[_ORIGINAL_RAX]

    def read(self, address: int, size: int) -> bytes:
        return linux.read_memory(self.pid, address, size)

    def call(self, number: int, *arguments: int) -> None:
        registers = Registers(*self._registers)
        registers[_RAX] = number
        for place, argument in zip(_ARGUMENTS, arguments, strict=False):
            registers[place] = argument
        linux.ptrace(_SET_REGISTERS, self.pid, ctypes.addressof(registers))
        for _ in ("entry", "exit"):
            _run_until(self.pid, signal.SIGTRAP)
        if -4096 < (result := self._get_registers()[_RAX]) < 0:
            raise OSError(-result, os.strerror(-result))

    def put_back(self) -> None:
        linux.ptrace(_SET_REGISTERS, self.pid, ctypes.addressof(self._registers))

    def _get_registers(self) -> "ctypes.Array[ctypes.c_long]":
        registers = Registers()
        linux.ptrace(_GET_REGISTERS, self.pid, ctypes.addressof(registers))
        return registers


@contextlib.contextmanager
def stopped(pid: int) -> Iterator[Process]:
    """Every thread is stopped, at a moment when the first is waiting in a system call."""
    while True:
        with contextlib.ExitStack() as stack:
            held: set[int] = set()
            while others := set(map(int, os.listdir(f"/proc/{pid}/task"))) - held:
                for thread in others:
                    linux.ptrace(_ATTACH, thread)
                    os.waitpid(thread, _ALL_THREADS)
                    stack.callback(linux.ptrace, _DETACH, thread)
                held |= others
            try:
                process = Process(pid)
            except BlockingIOError:
                continue
            stack.callback(process.put_back)
            yield process
            return


def _run_until(pid: int, awaited: int) -> None:
    while True:
        linux.ptrace(_UNTIL_SYSTEM_CALL, pid)
        if os.WSTOPSIG(os.waitpid(pid, _ALL_THREADS)[1]) == awaited:
            return
