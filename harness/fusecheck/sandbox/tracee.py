"""A thread that ptrace has stopped at a system call: its registers and its memory."""

import ctypes
import errno
import os
import platform
from dataclasses import dataclass

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
libc.ptrace.restype = ctypes.c_long

CONTINUE, TO_SYSCALL, SEIZE, LISTEN = 7, 24, 0x4206, 0x4208
_GET_REGISTERS, _SET_REGISTERS = 0x4204, 0x4205
_GENERAL_REGISTERS, _ARM_SYSCALL_NUMBER = 1, 0x404
_RED_ZONE, _PATH_MAX = 128, 4096


@dataclass(frozen=True)
class _Layout:
    """Positions in the kernel's `user_regs_struct`."""

    count: int
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int


_IS_ARM = platform.machine() == "aarch64"
_LAYOUT = (
    _Layout(34, 8, (0, 1, 2, 3, 4, 5), 0, 31)
    if _IS_ARM
    else _Layout(27, 15, (14, 13, 12, 7, 9, 8), 10, 19)
)
_Registers = ctypes.c_int64 * _LAYOUT.count
_Vector = ctypes.c_size_t * 2


def checked(result: int) -> int:
    if result == -1:
        raise error(ctypes.get_errno())
    return result


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    checked(libc.ptrace(request, thread, address, data))


class Tracee:
    def __init__(self, thread: int) -> None:
        self.thread = thread
        self._registers = self._current_registers()
        self.number: int = self._registers[_LAYOUT.number]
        self.arguments: list[int] = [self._registers[at] for at in _LAYOUT.arguments]
        self.needs_restoring = False
        """Callers rely on their registers, so a changed call is followed to its end."""
        self._changed: ctypes.Array[ctypes.c_int64] | None = None
        self._memory: int | None = None
        self._free: int = self._registers[_LAYOUT.stack] - _RED_ZONE
        self._borrowed: list[tuple[int, bytes]] = []
        self._result: int | None = None

    def integer(self, position: int) -> int:
        """An argument of C's type `int`, whose upper half is undefined."""
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, size: int) -> bytes:
        """Read the tracee's memory. The result is shorter where that memory ends."""
        memory = self._opened_memory()
        try:
            return os.pread(memory, size, address)
        except OSError:
            raise error(errno.EFAULT) from None

    def text(self, address: int) -> str:
        for size in (256, _PATH_MAX):
            text, end, _ = self.read(address, size).partition(b"\0")
            if end:
                return os.fsdecode(text)
        raise error(errno.ENAMETOOLONG)

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._opened_memory(), data, address) != len(data):
            raise error(errno.EFAULT)

    def set_argument(self, position: int, value: int | bytes) -> None:
        """Bytes are put below the thread's stack, and the argument points to them."""
        if isinstance(value, bytes):
            self._free = (self._free - len(value)) & ~15
            self._borrowed.append((self._free, self.read(self._free, len(value))))
            self.write(self._free, value)
            value = self._free
        self._to_change()[_LAYOUT.arguments[position]] = value
        self.needs_restoring = True

    def answer(self, result: int) -> None:
        """Skip the call. A negative `result` is an error number."""
        self._changed, self.needs_restoring = None, False
        self._set_number(-1)
        self._to_change()[_LAYOUT.result] = result

    def replace_call(self, number: int, arguments: tuple[int, ...], result: int) -> None:
        """Make another call, and tell the program that its own gave `result`."""
        self._set_number(number)
        for position, value in enumerate(arguments):
            self.set_argument(position, value)
        self._result = result

    def resume(self) -> None:
        self._close_memory()
        if self._changed is not None:
            self._transfer(_SET_REGISTERS, _GENERAL_REGISTERS, self._changed)
        ptrace(TO_SYSCALL if self.needs_restoring else CONTINUE, self.thread)

    def restore(self) -> None:
        """Undo our changes once the call has ended, and let the thread go on."""
        result = self._current_registers()[_LAYOUT.result]
        self._registers[_LAYOUT.result] = result if self._result is None else self._result
        try:
            for address, data in self._borrowed:
                self.write(address, data)
        finally:
            self._changed, self.needs_restoring = self._registers, False
            self.resume()

    def _to_change(self) -> "ctypes.Array[ctypes.c_int64]":
        if self._changed is None:
            self._changed = _Registers.from_buffer_copy(self._registers)
        return self._changed

    def _set_number(self, number: int) -> None:
        if _IS_ARM:
            self._transfer(_SET_REGISTERS, _ARM_SYSCALL_NUMBER, (ctypes.c_int * 1)(number))
        else:
            self._to_change()[_LAYOUT.number] = number

    def _current_registers(self) -> "ctypes.Array[ctypes.c_int64]":
        registers = _Registers()
        self._transfer(_GET_REGISTERS, _GENERAL_REGISTERS, registers)
        return registers

    def _transfer(self, request: int, kind: int, values: ctypes.Array) -> None:
        vector = _Vector(ctypes.addressof(values), ctypes.sizeof(values))
        ptrace(request, self.thread, kind, ctypes.addressof(vector))

    def _opened_memory(self) -> int:
        if self._memory is None:
            self._memory = os.open(f"/proc/{self.thread}/mem", os.O_RDWR)
        return self._memory

    def _close_memory(self) -> None:
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None
