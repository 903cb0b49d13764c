"""The process that traces a function and all that it starts, and ends them when it returns."""

import os
import pickle
import platform
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ..common.errors import FusecheckError
from . import seccomp
from .changes import held_back
from .overlay import Overlay
from .redirect import Redirector
from .storage import remove_tree
from .syscalls import MACHINES
from .tracee import CONTINUE, LISTEN, SEIZE, Tracee, checked, libc, ptrace

# Mark system calls; follow fork, vfork, clone and exec; report seccomp; kill all if we die.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_EXEC, _SECCOMP, _STOP = 4, 7, 128
_END_OF_CALL = signal.SIGTRAP | 0x80
_THREADS_TOO = 0x40000000
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_ENDINGS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT


def main(folder: Path, caller: int) -> None:
    """Reads `request` in `folder`, and writes `outcome` and `changes` there."""
    for ending in _ENDINGS:
        signal.signal(ending, lambda *_: sys.exit(1))
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    function, allowed, scratch = pickle.loads((folder / "request").read_bytes())
    overlay, tracer = Overlay(str(folder / "private"), allowed), None
    os.mkdir(overlay.private)
    overlay.hide(scratch)
    try:
        if os.getppid() == caller:
            tracer = _Tracer(Redirector(overlay))
            tracer.run(lambda: _call(function, folder), folder)
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
        if tracer:
            tracer.kill_all()
        try:
            (folder / "changes").write_bytes(pickle.dumps(held_back(overlay)))
        finally:
            remove_tree(overlay.private if os.getppid() == caller else scratch)


def _call(function: Callable[[], Any], folder: Path) -> Any:
    try:
        seccomp.install()
        # The tracer takes its private folder for the root. Seeing that shows that it is at work.
        if not os.path.samefile(folder / "private" / "proc", "/proc"):
            raise OSError("a path was not redirected")
    except OSError as failure:
        raise _cannot_protect(f"the system calls cannot be filtered ({failure})") from None
    return function()


def _cannot_protect(why: str) -> FusecheckError:
    return FusecheckError(
        f"the program was not started, since your files cannot be kept from it: {why}.\n"
        "fusecheck needs seccomp and ptrace for that, so it cannot run under a debugger or strace. "
        "Where there is nothing to lose, `--allow-writes /` runs the program unprotected."
    )


class _Tracer:
    def __init__(self, redirector: Redirector) -> None:
        self._redirector = redirector
        self._threads: set[int] = set()
        self._in_changed_call: dict[int, Tracee] = {}

    def run(self, function: Callable[[], Any], folder: Path) -> None:
        wait, release = os.pipe()
        if not (first := os.fork()):
            os.close(release)
            _child(function, wait, folder / "outcome")
        self._threads.add(first)
        try:
            if platform.machine() not in MACHINES:
                raise OSError(f"it knows only {' and '.join(MACHINES)}")
            ptrace(SEIZE, first, 0, _OPTIONS)
            os.close(os.open(f"/proc/{first}/mem", os.O_RDWR))
        except OSError as failure:
            refusal = _cannot_protect(f"it cannot be traced ({failure})")
            (folder / "outcome").write_bytes(pickle.dumps(refusal))
            return
        os.write(release, b"go")
        while first in self._threads:
            thread, status = os.waitpid(-1, _THREADS_TOO)
            if not os.WIFSTOPPED(status):
                self._threads.discard(thread)
                self._in_changed_call.pop(thread, None)
                continue
            self._threads.add(thread)
            with suppress(OSError):  # It may have been killed since it stopped.
                self._on_stop(thread, status >> 16, os.WSTOPSIG(status))

    def _on_stop(self, thread: int, event: int, cause: int) -> None:
        if event == _SECCOMP:
            tracee = Tracee(thread)
            self._redirector.handle(tracee)
            if tracee.needs_restoring:
                self._in_changed_call[thread] = tracee
            tracee.resume()
        elif cause == _END_OF_CALL and thread in self._in_changed_call:
            self._in_changed_call.pop(thread).restore()
        elif event == _STOP and cause != signal.SIGTRAP:  # SIGSTOP and its like must still stop.
            ptrace(LISTEN, thread)
        else:
            if event == _EXEC:  # The registers now belong to another program.
                self._in_changed_call.pop(thread, None)
            ptrace(CONTINUE, thread, 0, 0 if event or cause == _END_OF_CALL else cause)

    def kill_all(self) -> None:
        """A process that was started meanwhile reports with a stop, and is killed then."""
        for thread in self._threads:
            if _is_ours(thread):
                _kill(thread)
        with suppress(ChildProcessError):
            while True:
                thread, status = os.waitpid(-1, _THREADS_TOO)
                if os.WIFSTOPPED(status):
                    _kill(thread)


def _is_ours(thread: int) -> bool:
    """A thread that calls exec leaves its number without a report, and another may have it now."""
    with suppress(OSError):
        status = Path(f"/proc/{thread}/status").read_text()
        return any(f"\n{field}:\t{os.getpid()}\n" in status for field in ("TracerPid", "PPid"))
    return False


def _kill(thread: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(thread, signal.SIGKILL)


def _child(function: Callable[[], Any], wait: int, outcome: Path) -> NoReturn:
    try:
        for ending in _ENDINGS:
            signal.signal(ending, signal.SIG_DFL)
        checked(libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
        with outcome.open("wb") as file:
            if os.read(wait, 2):
                try:
                    pickle.dump(function(), file)
                except FusecheckError as failure:
                    pickle.dump(failure, file)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
