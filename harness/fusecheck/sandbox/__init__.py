"""Running code so that it sees its own writes, while the user's files stay as they are.

A seccomp filter stops each system call that names a file, and a tracer points it at a private
copy. That covers native code and child processes, and needs no privilege and no namespace. If the
tracer dies, the kernel kills all that it traced.
"""

from .launch import HeldBack, call_sandboxed

__all__ = ["HeldBack", "call_sandboxed"]
