"""`diff --base` compares a revision with the working tree, and leaves the repository as it is."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fusecheck import UsageError, cli
from fusecheck.cli import diff, redirection
from fusecheck.cli.checkout import Checkout, commit_of
from fusecheck.cli.sides import Compiler
from suites.harness.manual import ROOT, blocks
from suites.harness.plans import step

MODEL = """
import torch

def loss(logits):
    return logits.float().logsumexp(-1).sum()
"""
CAP = "logits = 30 * torch.tanh(logits.cumsum(0) / 30)"
CAPPED = MODEL.replace("    return", f"    {CAP}\n    return")
WORKLOAD = """
import torch
from net.model import loss

def head(env):
    return loss, (torch.empty(8192, 8192, device=env.device, dtype=torch.bfloat16),)
"""
PROGRAM = """
import subprocess, sys
from pathlib import Path
import torch
from net.model import loss

print("commit", subprocess.check_output(["git", "rev-parse", "HEAD"], text=True))
width, device = int(Path("data/width").read_text()), sys.argv[sys.argv.index("--device") + 1]
Path("data/checkpoint").write_text("overwritten")
Path("log.txt").write_text("new")
weight = torch.nn.Parameter(torch.ones(width, width, device=device))
optimiser, compiled = torch.optim.SGD([weight], lr=0.1), torch.compile(loss)
while True:
    compiled(weight).backward()
    optimiser.step()
"""


def git(*words):
    identity = "-c", "user.name=a", "-c", "user.email=a@b", "-c", "protocol.file.allow=always"
    return subprocess.check_output(["git", *identity, *map(str, words)], text=True).strip()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def commit(files):
    write(files)
    git("add", "--", *files)
    git("commit", "-qm", "a change")
    return git("rev-parse", "HEAD")


def everything_in(folder):
    files = (x for x in folder.rglob("*") if x.is_file())
    return {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in files}


@pytest.fixture
def repository(project, monkeypatch):
    """Its package is found as an editable install is, through an absolute path."""
    (top := project.path / "my project").mkdir()
    monkeypatch.chdir(top)
    monkeypatch.setenv("PYTHONPATH", str(top / "src"), prepend=":")
    git("init", "-qb", "main")
    files = {"src/net/model.py": MODEL, "src/net/__init__.py": "", ".gitignore": "data/\n"}
    commit(files | {"head.py": WORKLOAD, "train.py": PROGRAM})
    write({"data/width": "256", "data/checkpoint": "precious"})
    return top


def run(*words):
    command = [sys.executable, "-m", "fusecheck", "diff", *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def copy_of(repository, tmp_path):
    def copy_of(revision, may_link=True):
        checkout = Checkout(repository, tmp_path / "copy", may_link)
        checkout.write_commit(commit_of(repository, revision))
        return checkout

    return copy_of


def test_a_checkout_has_the_revision_and_touches_nothing(repository, copy_of, monkeypatch):
    first = git("rev-parse", "HEAD")
    commit({"src/net/model.py": CAPPED, "later.py": "", ".gitattributes": "*.py export-ignore"})
    write({"head.py": "stashed"})
    git("stash", "-q")
    write({"head.py": "staged", "untracked.py": ""})
    git("add", "head.py")
    git("config", "core.splitIndex", "true")
    for name in ("post-checkout", "post-index-change", "reference-transaction"):
        write({f".git/hooks/{name}": f"#!/bin/sh\ntouch '{repository}/{name}'"})
        Path(f".git/hooks/{name}").chmod(0o755)
    before = everything_in(repository)
    with monkeypatch.context() as as_in_a_hook:
        as_in_a_hook.setenv("GIT_DIR", str(repository / ".git"))
        as_in_a_hook.setenv("GIT_INDEX_FILE", str(repository / ".git" / "index"))
        root = copy_of("HEAD~1").root
    assert everything_in(repository) == before
    assert (root / "src/net/model.py").read_text() == MODEL
    assert (root / "data/width").read_text() == "256"
    assert not (root / "later.py").exists() and not (root / "untracked.py").exists()
    assert git("-C", root, "rev-parse", "HEAD") == first


def test_a_submodule_has_the_revisions_commit(repository, copy_of, monkeypatch):
    git("init", "-q", library := repository.with_name("library"))
    with monkeypatch.context() as there:
        there.chdir(library)
        commit({"ops.py": "old"})
    git("submodule", "-q", "add", library, "third_party")
    git("commit", "-qm", "a submodule")
    with monkeypatch.context() as there:
        there.chdir("third_party")
        commit({"ops.py": "new"})
    assert (copy_of("HEAD").root / "third_party/ops.py").read_text() == "old"


def test_a_copy_for_a_real_gpu_has_no_way_to_the_users_files(repository, copy_of):
    Path("data/elsewhere").symlink_to(repository / "head.py")
    root = copy_of("HEAD", may_link=False).root
    (root / "data/checkpoint").write_text("overwritten")
    assert Path("data/checkpoint").read_text() == "precious"
    assert not any(x.is_symlink() for x in root.rglob("*"))


def test_a_copy_for_a_real_gpu_lacks_the_revisions_links_that_leave_it(repository, copy_of):
    Path("checkpoints").symlink_to(repository / "data")
    Path("net").symlink_to("src/net")
    git("add", "checkpoints", "net")
    git("commit", "-qm", "links")
    root = copy_of("HEAD", may_link=False).root
    assert not (root / "checkpoints").exists() and (root / "net/model.py").exists()


def test_the_base_of_a_workload_writes_to_a_copy_of_an_ignored_folder(repository, monkeypatch):
    def plan(self, side, doing=""):
        if side.checkout:
            (side.checkout.root / "data/checkpoint").write_text("overwritten")
        return step(("exp@loss", 1))

    monkeypatch.setattr(Compiler, "plan", plan)
    assert cli.main(["diff", "--base=HEAD", "--target=h100", "head.py:head"]) == 0
    assert Path("data/checkpoint").read_text() == "precious"


def test_a_module_that_the_base_has_only_borrowed_gives_no_verdict(repository, monkeypatch, capsys):
    def plan(self, side, doing=""):
        if side.checkout and not (side.checkout.root / "alone.py").exists():
            raise UsageError("No module named 'alone'")
        return step(("exp@loss", 1))

    write({"alone.py": PROGRAM})
    monkeypatch.setattr(Compiler, "plan", plan)
    assert cli.main(["diff", "--base=HEAD", "-m", "alone"]) == 125
    assert "none of its own files" in capsys.readouterr().err


def test_an_ignored_folder_of_traces_is_not_compared_with_itself(repository):
    shutil.copy(ROOT / "suites/harness/samples/profiles/clip.json.gz", "data")
    assert cli.main(["diff", "--base=HEAD", "data"]) == 125
    git("add", "-f", "data/clip.json.gz")
    git("commit", "-qm", "a trace")
    assert cli.main(["diff", "--base=HEAD", "data"]) == 0


def test_a_kept_plan_may_name_files_that_have_changed(repository):
    plan = step(("exp@loss", 100))
    plan.graphs[0].dataflow[0].source = f"{repository}/src/net/model.py:4: return logits"
    commit({"plan.json": json.dumps(plan.to_json())})
    write({"src/net/model.py": CAPPED})
    assert cli.main(["diff", "--base", "HEAD", "plan.json"]) == 0


@pytest.mark.parametrize("folder", ["src", "venv/site-packages"])
def test_a_base_that_ran_the_working_trees_code_gives_no_verdict(repository, copy_of, folder):
    checkout, plan = copy_of("HEAD"), step(("exp@loss", 1))
    plan.graphs[0].dataflow[0].source = f"{repository}/{folder}/net/model.py:4: return logits"
    redirection.check_that_its_own_code_ran(checkout, plan)
    write({"src/net/model.py": CAPPED})
    with pytest.raises(UsageError, match=r"it imports .*net/model.py"):
        redirection.check_that_its_own_code_ran(checkout, plan)


@pytest.mark.parametrize("revision", ["mian", "HEAD~3", "--output=x", "HEAD:head.py", ""])
def test_a_revision_that_does_not_exist(repository, capsys, revision):
    assert cli.main(["diff", f"--base={revision}", "head.py:head", "--markdown=../a.md"]) == 125
    assert f"there is no revision {revision!r}" in capsys.readouterr().err
    assert "no verdict" in Path("../a.md").read_text()


def test_a_folder_that_is_no_repository(repository, capsys, monkeypatch):
    shutil.rmtree(".git")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(repository.parent))
    assert cli.main(["diff", "head.py:head", "--base", "main"]) == 125
    assert f"needs a git repository, and {repository} is in none" in capsys.readouterr().err


def test_a_plan_that_is_kept_in_the_repository(repository, capsys):
    commit({"plan.json": json.dumps(step(("exp@loss", 100)).to_json())})
    assert cli.main(["diff", "--base", "HEAD", "plan.json"]) == 0
    step(("exp@loss tanh@cap", 900)).save("plan.json")
    assert cli.main(["diff", "--base", "HEAD", "plan.json"]) == 1
    assert "after:  the working tree" in capsys.readouterr().out
    assert cli.main(["diff", "--base", "HEAD~1", "plan.json"]) == 125


@pytest.mark.parametrize(
    ("words", "program", "steps"),
    [
        ("--base main train.py --lr 1 --steps 9", "train.py --lr 1 --steps 9", 3),
        ("train.py --base main --steps 9", "train.py", 9),
        ("--base main train.py --compile", "train.py --compile", 3),
        ("--base main train.py --steps 2 -- --steps 9", "train.py --steps 9", 2),
        ("--base main -- train.py --steps 9", "train.py --steps 9", 3),
        ("--base main --steps 2 -m net.train --lr 1", "-m net.train --lr 1", 2),
        ("--base main -m net.train -- --steps 9", "-m net.train --steps 9", 3),
        ("--base main gone.py --lr 1", "gone.py --lr 1", 3),
        ("--base main head.py:head --steps 9", "", 9),
    ],
)
def test_whose_words_follow_a_program(repository, words, program, steps):
    diff.add_arguments(parser := argparse.ArgumentParser())
    options = parser.parse_args(words.split())
    assert (options.base, options.program, options.steps) == ("main", program.split(), steps)


@pytest.mark.starts_ranks
def test_a_workloads_regression_is_traced_to_its_line(repository):
    write({"src/net/model.py": CAPPED})
    before = everything_in(repository)
    done = run("--base", "main", "head.py:head", "--target=h100", "--json")
    assert done.returncode == 1, done.stderr
    assert (
        json.loads(done.stdout)["changes"][0]["source"] == f"{repository}/src/net/model.py:5: {CAP}"
    )
    assert everything_in(repository) == before


@pytest.mark.starts_ranks
def test_a_base_that_fails_to_run(repository):
    commit({"src/net/model.py": "raise OSError('no weights')"})
    write({"src/net/model.py": MODEL})
    done = run("--base", "main", "head.py:head", "--target=h100")
    assert (done.returncode, done.stdout) == (125, "")
    assert "the base, main (" in done.stderr and "OSError: no weights" in done.stderr


@pytest.mark.starts_ranks
@pytest.mark.extended
@pytest.mark.parametrize(("target", "device"), [("h100", "cuda"), ("cpu", "cpu")])
def test_a_program_changes_no_file(repository, target, device):
    write({"src/net/model.py": CAPPED})
    before = everything_in(repository)
    done = run("--base=main", f"--target={target}", "--json", "train.py", "--device", device)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["changes"][0]["source"].endswith(CAP)
    assert everything_in(repository) == before


@pytest.mark.starts_ranks
@pytest.mark.extended
def test_a_new_file_that_runs_nothing_of_the_base_gives_no_verdict(repository):
    write({"alone.py": WORKLOAD.replace("from net.model", "from helper"), "helper.py": MODEL})
    done = run("--base", "main", "alone.py:head", "--target=h100")
    assert done.returncode == 125 and "none of its own files" in done.stderr


@pytest.mark.starts_ranks
@pytest.mark.extended
def test_bisect_finds_the_commit_past_a_broken_one(repository):
    good = git("rev-parse", "HEAD")
    guilty = commit({"src/net/model.py": CAPPED})
    commit({"src/net/model.py": "def loss(:"})
    commit({"src/net/model.py": CAPPED + "# mended"})
    write({"new_workload.py": WORKLOAD})
    git("bisect", "start", "HEAD", good)
    check = sys.executable, "-m", "fusecheck", "diff", "--target=h100", "--base", good
    said = git("bisect", "run", *check, "new_workload.py:head")
    assert f"{guilty} is the first bad commit" in said and "# skip:" in git("bisect", "log")


def test_the_manuals_workflow(tmp_path):
    (workflow,) = blocks(ROOT / "docs" / "reports.md", "yaml")
    (command,) = (x for x in workflow.code.splitlines() if "fusecheck diff" in x)
    diff.add_arguments(parser := argparse.ArgumentParser())
    options = parser.parse_args(command.partition("fusecheck diff")[2].split())
    assert options.base and f"--body-file {options.markdown}" in workflow.code
    if not (actionlint := shutil.which("actionlint")):
        pytest.skip("the rest needs actionlint")
    (file := tmp_path / "fusecheck.yml").write_text(workflow.code)
    done = subprocess.run([actionlint, file], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
