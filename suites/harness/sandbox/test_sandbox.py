"""Whatever a program does to files, it sees its own changes and the user's files stay."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

import fusecheck
from fusecheck.sandbox import call_sandboxed
from fusecheck.sandbox.allowed import caches

OPERATIONS = Path(__file__).parents[1] / "samples" / "programs" / "file_operations.py"
FILES = {"a/a": "real 1", "a/b/c": "real 2", "a/c/a/b": "real 3", "b": "real 4"}
FILES |= {f"{'deep/' * depth}file": "" for depth in range(1, 8)}


def fill(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "link").symlink_to("a")


def snapshot(folder):
    """The change time moves with any change to a file, also to its attributes alone."""
    found = {path: path.lstat() for path in (folder, *folder.rglob("*"))}
    return {path: (x.st_ino, x.st_size, x.st_ctime_ns) for path, x in found.items()}


@pytest.fixture
def files(tmp_path, monkeypatch):
    fill(folder := tmp_path / "files")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def sandboxed(files, tmp_path):
    def run(*command, allow=()):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        call = functools.partial(subprocess.run, command, capture_output=True, text=True)
        before = snapshot(files)
        done, held = call_sandboxed(call, scratch, [files / path for path in allow])
        assert done.returncode == 0, done.stderr
        assert allow or snapshot(files) == before
        names = [(x.action, *filter(None, (x.path, x.new_path))) for x in held]
        return done.stdout, {" ".join(x).replace(f"{files}/", "") for x in names}

    return run


def python(source):
    return sys.executable, "-c", f"import os, shutil\n{textwrap.dedent(source)}"


@pytest.mark.parametrize("seed", range(8))
def test_random_operations_end_as_they_do_without_it(sandboxed, files, seed):
    command = sys.executable, str(OPERATIONS), str(seed)
    seen, _ = sandboxed(*command)
    assert seen.splitlines() == subprocess.check_output(command, text=True).splitlines()


@pytest.mark.parametrize(
    ("script", "shows", "held"),
    [
        ("echo new >b; cat b", "new", {"change b"}),
        ("echo more >>link/a; cat a/a", "real 1more", {"change a/a"}),
        ("sed -i s/real/new/ b; cat b", "new 4", {"change b"}),
        ("rm -r a; ls", "b deep link", {"delete a"}),
        ("rm -r deep; ls", "a b link", {"delete deep"}),
        ("cd a; mv ../a ../moved; cat a", "real 1", {"rename a moved"}),
        ("touch -d 2001-01-01 a; echo >>a/a; mv a z; ls z/b; date -r z +%Y", "c 2001", None),
        ("mv a old; cat old/b/c; cd old/b; ls ..", "real 2a b c", {"rename a old"}),
        ("cp -a a copy; tar c copy | tar x -C a; cat a/copy/a", "real 1", None),
        ("ln b hard; echo new >hard; cat b", "new", {"change b", "create hard"}),
        ("chmod 600 b; touch a/a; stat -c %a b", "600", {"change b", "change a/a"}),
        ("mkdir new; cd new; echo 'echo ran' >s; chmod +x s; ./s", "ran", {"create new"}),
        ("exec 3<b; echo new >/dev/fd/3; cat b", "new", {"change b"}),
        ("echo new >/proc/self/cwd/b; cat b", "new", {"change b"}),
        ("env -i setsid -w sh -c 'echo new >b'; cat b", "new", {"change b"}),
        ("mkfifo pipe; echo through >pipe & cat pipe; rm pipe", "through", set()),
        ("echo gone >/dev/null; echo shown >/dev/stdout; : <>b", "shown", set()),
    ],
)
def test_commands(sandboxed, script, shows, held):
    output, listed = sandboxed("sh", "-ec", script)
    assert " ".join(output.split()) == shows
    assert held in (None, listed)


def test_a_static_program_makes_its_own_system_calls(sandboxed, tmp_path):
    source = '#include <stdio.h>\nint main() { fputs("new", fopen("b", "w")); remove("a/a"); }'
    subprocess.run(
        ["g++", "-static", "-xc", "-", "-o", tmp_path / "static"], input=source.encode(), check=True
    )
    assert sandboxed(tmp_path / "static")[1] == {"change b", "delete a/a"}


def test_mapped_files_databases_sockets_and_new_modules(sandboxed):
    source = """
        import mmap, multiprocessing.connection as links, sqlite3, threading
        with open("b", "r+b") as file:
            mmap.mmap(file.fileno(), 0)[:4] = b"fake"
        with sqlite3.connect("a/runs.db") as runs:
            runs.execute("create table runs (loss)")
        os.makedirs(deep := "long" * 20)
        listener = links.Listener(f"{deep}/socket")
        threading.Thread(target=lambda: links.Client(listener.address).send("sent")).start()
        open("made.py", "w").write("name = 'imported'")
        import made
        try:
            os.fchmod(os.open("a/a", os.O_RDONLY), 0)
        except OSError as error:
            print(open("b").read(), listener.accept().recv(), made.name, error.strerror)
    """
    assert sandboxed(*python(source))[0] == "fake 4 sent imported Read-only file system\n"


def test_zeros_take_no_disk(sandboxed):
    source = """
        with open("big", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, 1 << 27)
            os.write(file.fileno(), b"head")
            file.write(bytes(1 << 27) + b"tail")
            file.flush()
            os.writev(file.fileno(), [b"more", bytes(1 << 27)])
        shutil.copyfile("big", "best")
        expected = b"head" + bytes(1 << 27) + b"tailmore" + bytes(1 << 27)
        assert open("best", "rb").read() == expected
        print(512 * (os.stat("big").st_blocks + os.stat("best").st_blocks))
    """
    assert int(sandboxed(*python(source))[0]) < 1 << 22


def test_a_path_that_is_let_through(sandboxed, files):
    script = """
        mkdir -p out/logs; echo kept >out/logs/log; echo held >out/checkpoint
        echo new >b.tmp; mv b.tmp b
        ln -s ../../a/a out/logs/link; echo held >out/logs/link
        ! ln a/b/c out/logs/hard 2>/dev/null
        ls out
    """
    output, held = sandboxed("sh", "-ec", script, allow=["out/logs", "b"])
    assert (output.split(), held) == (
        ["checkpoint", "logs"],
        {"create out/checkpoint", "change a/a"},
    )
    assert [Path(x).read_text() for x in ("out/logs/log", "b", "a/a")] == [
        "kept\n",
        "new\n",
        "real 1",
    ]
    assert os.listdir("out") == ["logs"]


def test_what_is_let_through_is_not_moved_to_where_it_would_be_lost(sandboxed):
    script = "! mv a/b kept; ! mv a old; echo new >a/b/new; mv a/b/new moved; cat moved"
    assert sandboxed("sh", "-ec", script, allow=["a/b"]) == ("new\n", {"create moved"})
    assert os.listdir("a/b") == ["c"]


def test_a_program_that_tidies_the_temporary_folder_does_not_find_ours(sandboxed, tmp_path):
    assert sandboxed("ls", tmp_path)[0] == "files\n"


def test_rivals_create_and_append_without_loss(sandboxed):
    source = """
        for child in range(4):
            if not os.fork():
                for number in range(200):
                    with open(f"log{number}", "ab", buffering=0) as file:
                        file.write(b"x" * (1 if child else 70_000))
                os._exit(0)
        assert not any(os.wait()[1] for _ in range(4))
        print({os.path.getsize(f"log{number}") for number in range(200)})
    """
    assert sandboxed(*python(source))[0] == "{70003}\n"


def test_a_cache_in_a_folder_of_other_things_lets_only_its_own_through(sandboxed, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", os.path.abspath("a"))
    sandboxed("sh", "-ec", "rm -r a/b; mkdir a/models--team--name", allow=["nothing"])
    assert sorted(os.listdir("a")) == ["a", "b", "c", "models--team--name"]


def test_caches_fill_and_what_lies_beside_them_does_not(sandboxed, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(home := tmp_path / "scratch"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    script = (
        'for x in "$HF_HOME/hub" "$HF_HOME/run" "$TRITON_CACHE_DIR"; do mkdir -p $x; :>$x/f; done'
    )
    sandboxed("sh", "-ec", script)
    assert os.listdir(home) == ["hub"]
    assert (home / "hub/f").exists() and (tmp_path / "triton/f").exists()
    assert Path.cwd() not in caches({"TRITON_CACHE_DIR": "."})


# It gives up root, and forbids the system calls that it is given, as a container's profile does.
RESTRICTED = """
import ctypes, functools, os, pathlib, struct, subprocess, sys
from fusecheck import FusecheckError
from fusecheck.sandbox import call_sandboxed
libc = ctypes.CDLL(None)
rules = [(0x20, 0, 0, 0)]
for number in sys.argv[2:]:
    rules += [(0x15, 0, 1, int(number)), (6, 0, 0, 0x50001)]
rules.append((6, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in rules))
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
assert os.geteuid() and libc.unshare(0x10000000) == -1
script = "echo new >b; rm -r a; cat b"
try:
    call = functools.partial(subprocess.getoutput, script)
    print(call_sandboxed(call, pathlib.Path(sys.argv[1]), [])[0])
except FusecheckError as error:
    print(error)
"""
UNSHARE, PTRACE = ("272", "101") if os.uname().machine == "x86_64" else ("97", "117")


@pytest.mark.parametrize(
    ("forbidden", "says"), [([UNSHARE], "new\n"), ([UNSHARE, PTRACE], "was not started")]
)
def test_without_privilege_or_namespaces(forbidden, says):
    as_root = os.geteuid() == 0
    interpreter = "/usr/bin/python3" if as_root else sys.executable  # Root's may be in its home.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(Path(fusecheck.__file__).parent, folder / "fusecheck")
        fill(folder / "files")
        (folder / "scratch").mkdir()
        if as_root:
            subprocess.run(["chown", "-R", "65534:65534", folder], check=True)
        before = snapshot(folder / "files")
        output = subprocess.check_output(
            [interpreter, "-c", RESTRICTED, folder / "scratch", *forbidden],
            cwd=folder / "files",
            env={"PYTHONPATH": name, "PATH": os.defpath, "HOME": name},
            text=True,
            **({"user": 65534, "group": 65534, "extra_groups": []} if as_root else {}),
        )
        assert says in output and snapshot(folder / "files") == before
