"""Linux's system calls that reach files, and what the sandbox needs to know of their arguments."""

import platform
from dataclasses import dataclass

MACHINES = ("x86_64", "aarch64")
AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
NEWEST_KNOWN = 462
"""A call with a higher number might change files, so it is reported as not implemented."""


@dataclass(frozen=True)
class Syscall:
    name: str
    numbers: tuple[int, int | None]
    """On each of `MACHINES`."""
    action: str
    """The method of `Redirector` that handles it, or `forbidden` or `missing`."""
    paths: tuple[int, ...] = (0,)
    """The positions of its paths among the arguments."""
    at: bool = False
    """Whether a folder's descriptor comes before each path."""
    follows: bool = True
    """Whether it follows a symbolic link at the end of a path, unless a flag says otherwise."""
    flags: int | None = None
    """The position of its flags."""

    @property
    def number(self) -> int | None:
        return self.numbers[MACHINES.index(platform.machine())]


SYSCALLS = (
    Syscall("open", (2, None), "open", flags=1),
    Syscall("creat", (85, None), "open"),
    Syscall("openat", (257, 56), "open", (1,), at=True, flags=2),
    Syscall("stat", (4, None), "look"),
    Syscall("lstat", (6, None), "look", follows=False),
    Syscall("newfstatat", (262, 79), "look", (1,), at=True, flags=3),
    Syscall("statx", (332, 291), "look", (1,), at=True, flags=2),
    Syscall("statfs", (137, 43), "look"),
    Syscall("access", (21, None), "look"),
    Syscall("faccessat", (269, 48), "look", (1,), at=True),
    Syscall("faccessat2", (439, 439), "look", (1,), at=True, flags=3),
    Syscall("readlink", (89, None), "look", follows=False),
    Syscall("readlinkat", (267, 78), "look", (1,), at=True, follows=False),
    Syscall("getxattr", (191, 8), "look"),
    Syscall("lgetxattr", (192, 9), "look", follows=False),
    Syscall("listxattr", (194, 11), "look"),
    Syscall("llistxattr", (195, 12), "look", follows=False),
    Syscall("inotify_add_watch", (254, 27), "look", (1,)),
    Syscall("chdir", (80, 49), "look"),
    Syscall("execve", (59, 221), "look"),
    Syscall("execveat", (322, 281), "look", (1,), at=True, flags=4),
    Syscall("getcwd", (79, 17), "tell_folder"),
    Syscall("truncate", (76, 45), "modify"),
    Syscall("chmod", (90, None), "modify"),
    Syscall("fchmodat", (268, 53), "modify", (1,), at=True),
    Syscall("fchmodat2", (452, 452), "modify", (1,), at=True, flags=3),
    Syscall("chown", (92, None), "modify"),
    Syscall("lchown", (94, None), "modify", follows=False),
    Syscall("fchownat", (260, 54), "modify", (1,), at=True, flags=4),
    Syscall("utime", (132, None), "modify"),
    Syscall("utimes", (235, None), "modify"),
    Syscall("futimesat", (261, None), "modify", (1,), at=True),
    Syscall("utimensat", (280, 88), "modify", (1,), at=True, flags=3),
    Syscall("setxattr", (188, 5), "modify"),
    Syscall("lsetxattr", (189, 6), "modify", follows=False),
    Syscall("removexattr", (197, 14), "modify"),
    Syscall("lremovexattr", (198, 15), "modify", follows=False),
    Syscall("fchmod", (91, 52), "modify_open_file"),
    Syscall("fchown", (93, 55), "modify_open_file"),
    Syscall("fsetxattr", (190, 7), "modify_open_file"),
    Syscall("fremovexattr", (199, 16), "modify_open_file"),
    Syscall("ioctl", (16, 29), "modify_open_file"),
    Syscall("mkdir", (83, None), "make_folder", follows=False),
    Syscall("mkdirat", (258, 34), "make_folder", (1,), at=True, follows=False),
    Syscall("mknod", (133, None), "create", follows=False),
    Syscall("mknodat", (259, 33), "create", (1,), at=True, follows=False),
    Syscall("symlink", (88, None), "create", (1,), follows=False),
    Syscall("symlinkat", (266, 36), "create", (2,), at=True, follows=False),
    Syscall("link", (86, None), "link", (0, 1), follows=False),
    Syscall("linkat", (265, 37), "link", (1, 3), at=True, follows=False, flags=4),
    Syscall("unlink", (87, None), "remove", follows=False),
    Syscall("rmdir", (84, None), "remove", follows=False),
    Syscall("unlinkat", (263, 35), "remove", (1,), at=True, follows=False, flags=2),
    Syscall("rename", (82, None), "rename", (0, 1), follows=False),
    Syscall("renameat", (264, 38), "rename", (1, 3), at=True, follows=False),
    Syscall("renameat2", (316, 276), "rename", (1, 3), at=True, follows=False, flags=4),
    Syscall("bind", (49, 200), "name_socket"),
    Syscall("connect", (42, 203), "name_socket"),
    Syscall("write", (1, 64), "write"),
    Syscall("pwrite64", (18, 68), "write"),
    Syscall("writev", (20, 66), "write"),
    Syscall("fallocate", (285, 47), "reserve"),
    Syscall("sendfile", (40, 71), "copy"),
    Syscall("copy_file_range", (326, 285), "copy"),
    # Programs fall back to the calls above where these are missing.
    Syscall("openat2", (437, 437), "missing"),
    Syscall("io_uring_setup", (425, 425), "missing"),
    # These would change what a path means, or write to a file without opening it by name.
    Syscall("chroot", (161, 51), "forbidden"),
    Syscall("pivot_root", (155, 41), "forbidden"),
    Syscall("setns", (308, 268), "forbidden"),
    Syscall("mount", (165, 40), "forbidden"),
    Syscall("umount2", (166, 39), "forbidden"),
    Syscall("open_tree", (428, 428), "forbidden"),
    Syscall("move_mount", (429, 429), "forbidden"),
    Syscall("fsopen", (430, 430), "forbidden"),
    Syscall("fspick", (433, 433), "forbidden"),
    Syscall("mount_setattr", (442, 442), "forbidden"),
    Syscall("open_by_handle_at", (304, 265), "forbidden"),
    Syscall("pidfd_getfd", (438, 438), "forbidden"),
    Syscall("fanotify_init", (300, 262), "forbidden"),
    Syscall("acct", (163, 89), "forbidden"),
    Syscall("swapon", (167, 224), "forbidden"),
)
LSEEK = Syscall("lseek", (8, 62), "")
