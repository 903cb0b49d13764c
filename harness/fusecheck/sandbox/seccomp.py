"""The filter that hands a process's file operations to its tracer. Children inherit it."""

import ctypes
import errno
import platform
import struct

from .syscalls import AT_EMPTY_PATH, MACHINES, NEWEST_KNOWN, SYSCALLS, Syscall
from .tracee import checked, libc

LARGE_WRITE = 1 << 16
_AUDIT_ARCHITECTURES = 0xC000003E, 0xC00000B7
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
# FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR and FS_IOC_ENABLE_VERITY work on a file opened for reading.
_CHANGING_IOCTLS = 0x40086602, 0x401C5820, 0x40806685

_Instruction = tuple[int, int, int, int]
"""The operation, how many instructions to skip if it holds and if not, and the operand."""


def install() -> None:
    """Install the filter. Without a tracer the filtered calls fail, so nothing gets past it."""
    instructions = _program()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in instructions))
    header = struct.pack("HP", len(instructions), ctypes.addressof(code))
    checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    checked(libc.prctl(_PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0))


def _program() -> list[_Instruction]:
    missing = _verdict(_FAIL | errno.ENOSYS)
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, _AUDIT_ARCHITECTURES[MACHINES.index(platform.machine())]),
        missing,
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 0, 1, NEWEST_KNOWN + 1),
        missing,
    ]
    for call in SYSCALLS:
        if call.number is not None:
            rule = _rule(call)
            program += [(_IF_EQUAL, 0, len(rule), call.number), *rule]
    return [*program, _verdict(_ALLOW)]


def _rule(call: Syscall) -> list[_Instruction]:
    if call.action in ("missing", "forbidden"):
        return [_verdict(_FAIL | (errno.ENOSYS if call.action == "missing" else errno.EPERM))]
    if call.name == "ioctl":
        return _traced_if(1, [(_IF_EQUAL, request) for request in _CHANGING_IOCTLS])
    if call.name in ("write", "pwrite64"):
        low = _traced_if(2, [(_IF_AT_LEAST, LARGE_WRITE)])
        high = (_LOAD, 0, 0, _ARGUMENTS + 2 * 8 + 4), (_IF_AT_LEAST, len(low) - 1, 0, 1)
        return [*high, *low]
    if call.name in ("newfstatat", "statx") and call.flags:  # libc spells `fstat` with these.
        flags = _LOAD, 0, 0, _ARGUMENTS + 8 * call.flags
        return [flags, (_IF_ANY_BIT, 0, 1, AT_EMPTY_PATH), _verdict(_ALLOW), _verdict(_TRACE)]
    return [_verdict(_TRACE)]


def _traced_if(argument: int, tests: list[tuple[int, int]]) -> list[_Instruction]:
    """The tests are of the argument's low 32 bits."""
    jumps = [(test, len(tests) - at, 0, value) for at, (test, value) in enumerate(tests)]
    return [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), *jumps, _verdict(_ALLOW), _verdict(_TRACE)]


def _verdict(action: int) -> _Instruction:
    return _RETURN, 0, 0, action
