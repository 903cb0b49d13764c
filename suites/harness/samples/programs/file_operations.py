"""`file_operations.py SEED`: random operations in this folder. Prints each one's outcome."""

import errno
import os
import random
import shutil
import sys
from pathlib import Path

draw = random.Random(sys.argv[1])
top = os.getcwd()


def name():
    return "/".join(draw.choices(("a", "b", "c", "link"), k=draw.choice((1, 1, 2, 2, 3))))


def write(path, mode):
    with open(path, mode) as file:
        file.write(str(draw.random()) * draw.choice((1, 9000)))


def within(folder, path):
    os.chdir(folder)
    try:
        write(path, "a")
        return os.path.relpath(os.getcwd(), top), sorted(os.listdir())
    finally:
        os.chdir(top)


def through_descriptor(folder, path):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.unlink(path, dir_fd=descriptor)
    finally:
        os.close(descriptor)


def everything(folder="."):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry.path)
        elif entry.is_dir():
            yield from ((entry.path, "folder"), *everything(entry.path))
        else:
            text = Path(entry.path).read_text()
            yield entry.path, entry.stat().st_mode, len(text), text[:9], text[-9:]


OPERATIONS = {
    "write": lambda a, b: write(a, draw.choice(("w", "a", "x", "r+"))),
    "truncate": lambda a, b: os.truncate(a, 3),
    "chmod": lambda a, b: os.chmod(a, draw.choice((0o700, 0o755))),
    "mkdir": lambda a, b: os.mkdir(a),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "rename": os.rename,
    "replace": os.replace,
    "unlink": lambda a, b: os.unlink(a),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "symlink": lambda a, b: os.symlink(draw.choice((b, f"{top}/{b}")), a),
    "copy": shutil.copyfile,
    "within": within,
    "descriptor": through_descriptor,
    "list": lambda a, b: sorted(os.listdir(a)),
}
for _ in range(150):
    kind, first, second = draw.choice(list(OPERATIONS)), name(), name()
    try:
        outcome = OPERATIONS[kind](first, second)
    except OSError as error:
        # Where a rename is wrong in two ways, kernels differ in which they report.
        outcome = "fails" if kind in ("rename", "replace") else errno.errorcode.get(error.errno)
    print(kind, first, second, outcome)
print(*everything(), sep="\n")
