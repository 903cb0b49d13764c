"""A program on a described GPU loses no file, leaks no secret and leaves nothing running."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fusecheck import FusecheckError, RankError, UsageError
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import run_program
from fusecheck.report.html import plan_page

pytestmark = pytest.mark.starts_ranks
SAVES = Path(__file__).parents[1] / "samples" / "programs" / "saves.py"
TOKEN = "not-a-real-token"
WAYS = """by_path by_open_file through_a_buffer through_a_temporary_file save_then_remove_the_older
on_host_in_half in_a_dataclass with_numpy with_pickle with_safetensors in_a_child metrics""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def saved(h100, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    for way in WAYS:
        (folder / way).mkdir()
        (folder / way / "real").write_text("REAL")
    program = ProgramRequest.of([SAVES, folder, f"--hub_token={TOKEN}"], "stock", None)
    return folder, run_program(h100, program)


@pytest.mark.parametrize("way", WAYS)
def test_a_real_result_survives(saved, way):
    folder, plan = saved
    assert {x.name: x.read_text() for x in (folder / way).iterdir()} == {"real": "REAL"}
    assert any(x.startswith("held back") and x.endswith(f"{way}/real") for x in plan.notes)


def test_a_token_stays_out_of_plans_and_pages(saved):
    _, plan = saved
    assert "--hub_token=***" in plan.params["args"]
    assert TOKEN not in plan_page(plan) + str(plan.to_json())


def test_a_failure_lists_what_was_held_back_and_no_token(h100, project):
    project.makepyfile(
        fails="import os, sys\nif int(os.environ['RANK']):\n os.remove('other.py'); exit(sys.argv)",
        other="",
    )
    with pytest.raises(RankError, match=r"'--api-key', '\*\*\*'.\nheld back: delete other.py"):
        run_program(
            h100, ProgramRequest.of(["fails.py", "--api-key", TOKEN], "stock", None), world_size=2
        )


@pytest.mark.parametrize("paths", ["out", [""], [None]])
def test_a_slip_lets_nothing_through(h100, paths):
    with pytest.raises(UsageError, match="a list of paths, none empty"):
        run_program(h100, ProgramRequest.of(["-m", "this"], "stock", None), allow_writes=paths)


def test_run_reads_the_settings(project, command):
    project.makepyprojecttoml(
        '[tool.fusecheck]\ntarget = "h100"\nall-ranks = true\nallow-writes = ["seen"]'
    )
    project.makepyfile(
        ranks="""
        import os
        for folder in ("seen", "also", "held"):
            os.makedirs(f"{folder}/{os.environ.get('RANK')}")
        """
    )
    command("run", "--world-size=4", "--allow-writes=also", "ranks.py")
    assert sorted(os.listdir("seen")) == sorted(os.listdir("also")) == [*"0123"]
    assert not os.path.exists("held")
    command("run", "--no-target", "ranks.py")
    assert os.listdir("held") == ["None"]


SLEEPER = """
import pathlib, subprocess, time
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
pathlib.Path("pid").write_text(str(child.pid))
time.sleep(60)
"""
DESCRIBED = "--target=h100", "--allow-writes=pid"


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        *((x, y) for x in (DESCRIBED, ["--target=cpu"], []) for y in ("SIGTERM", "SIGHUP")),
        (DESCRIBED, "SIGKILL"),
    ],
)
def test_a_signal_ends_the_children_and_removes_the_folder(project, options, ending):
    project.makepyfile(sleeper=SLEEPER)
    temporary, pid = project.mkdir("temporary"), project.path / "pid"
    command = [sys.executable, "-m", "fusecheck", "run", *options, "sleeper.py"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}) as run:
        while run.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.05)
        child = psutil.Process(int(pid.read_text()))
        run.send_signal(getattr(signal, ending))
    deadline = time.monotonic() + 10
    while os.listdir(temporary) and time.monotonic() < deadline:
        time.sleep(0.05)
    psutil.wait_procs([child], 2)
    assert run.returncode and not os.listdir(temporary)
    assert not child.is_running() or child.status() == "zombie"


def test_the_hub_takes_no_upload(h100, project, monkeypatch, server):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    project.makepyfile(
        pushes="""
        import huggingface_hub as hub
        repository = hub.create_repo("team/model").repo_id
        hub.file_exists(repository, "config.json")
        hub.upload_file(path_or_fileobj=b"weights", path_in_repo="model.bin", repo_id=repository)
        """
    )
    with pytest.raises(FusecheckError, match="exited with status 1"):
        run_program(h100, ProgramRequest.of(["pushes.py"], "stock", None))
    assert set(server.methods) <= {"GET", "HEAD"} and server.methods
