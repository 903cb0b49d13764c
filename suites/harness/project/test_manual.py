"""The manual's examples run, and its links lead somewhere."""

import argparse
import importlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fusecheck import runner
from fusecheck.cli import main
from fusecheck.common import settings
from fusecheck.ranks.warm import WarmRanks
from suites.extended import sampled
from suites.harness.manual import PAGES, ROOT, as_test_module, blocks, commands

SAMPLES = Path(__file__).parents[1] / "samples" / "manual"
QUICK_START = ROOT / "docs" / "quickstart.md"
SLOW_PAGES = "time.md", "reports.md", "repro.md"
"""Other tests in CI run the same commands."""


def pages_with(language, slow=()):
    pages = [page for page in PAGES if blocks(page, language)]
    in_ci = [page for page in pages if page.name not in slow]
    return pytest.mark.parametrize("page", sampled(pages, *in_ci), ids=lambda page: page.name)


@pytest.fixture
def reader(project, monkeypatch):
    """The folder in which a reader types the commands, without a GPU."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "stdin", io.StringIO())  # The reader answers no question.
    (project.path / "tox.ini").unlink()
    return project


@pytest.fixture(scope="module")
def shared_ranks():
    """Starting ranks is most of what a `fusecheck` command costs, so the examples share theirs."""
    kept = {}

    def borrow(target, *arguments):
        if target not in kept:
            kept[target] = WarmRanks(target, *arguments)
            kept[target].close = lambda: None
        return kept[target]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "WarmRanks", borrow)
        yield
    for ranks in kept.values():
        WarmRanks.close(ranks)


def lay_out_samples(folder):
    """The files that the examples name."""
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
    shutil.copytree(ROOT / "fixtures", folder / "fixtures")
    (folder / "pyproject.toml").write_text("[tool.fusecheck]\n")
    (folder / "test_seam.py").write_text(blocks(ROOT / "README.md", "python")[0].code)
    with runner.Runner("h100") as h100:
        plan = h100.run("model.py:layer")
    plan.save(folder / "old.json")
    plan.save(folder / "new.json")
    (folder / "job.log").write_text(plan.code)
    git = "git init -qb main; git add .; git -c user.name=a -c user.email=a@b commit -qm start"
    subprocess.run(["bash", "-ec", git], check=True)


def run(command, capfd):
    is_plain = not re.search(r"[|<>$;&*]", command.text.partition(" # ")[0])
    # The shared ranks still have the modules that they imported before an example's edit.
    needs_new_ranks = command.words[1:3] == ["diff", "--base"]
    if command.words[0] == "fusecheck" and is_plain and not needs_new_ranks:
        status = main(command.words[1:])
    else:
        status = subprocess.run(["bash", "-ec", command.text], stdin=subprocess.DEVNULL).returncode
    said = "".join(capfd.readouterr())
    assert status == command.status, f"{command.text}\n{said}"
    return said


@pytest.mark.starts_ranks
@pages_with("sh", slow=SLOW_PAGES)
def test_commands_run_and_print_what_is_shown(page, reader, shared_ranks, capfd):
    if not any(command.is_run for block in blocks(page, "sh") for command in commands(block)):
        pytest.skip("the page's commands are only checked")
    if page != QUICK_START:
        lay_out_samples(reader.path)
    if any("fusecheck review" in block.code for block in blocks(page, "sh")):
        reader.runpytest_subprocess().assert_outcomes(failed=1)  # Leaves a plan to review.
    said = ""
    for block in blocks(page):
        if block.language == "sh":
            said = "".join(run(command, capfd) for command in commands(block) if command.is_run)
        elif block.mark == "output":
            for shown in re.split(r"\n|\.\.\.", block.code):
                assert shown.strip() in said, f"{block} shows what was not printed"


@pytest.mark.starts_ranks
def test_python_examples_pass(reader):
    shutil.copytree(SAMPLES, reader.path, dirs_exist_ok=True)
    examples = [block for page in PAGES for block in blocks(page, "python") if block.is_run]
    modules = {
        reader.path / f"test_{block.page.stem}_line_{block.line}.py": as_test_module(block)
        for block in examples
    }
    for path, source in modules.items():
        path.write_text(source)
    result = reader.runpytest_subprocess("--update-golden", "--tb=short")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= len(examples)
    assert all(path.read_text() == source for path, source in modules.items()), "stale inline text"


@pages_with("python")
def test_python_that_is_not_run_still_parses(page):
    for block in blocks(page, "python"):
        assert compile(block.code, str(block), "exec")


@pages_with("toml")
def test_settings_are_valid(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "pyproject.toml").write_text(block.code)
        assert settings.load(tmp_path).file or "[tool.fusecheck]" not in block.code


@pytest.fixture(scope="module")
def pytest_flags():
    command = [sys.executable, "-m", "pytest", "--help"]
    return set(re.findall(r"--[\w-]+", subprocess.check_output(command, cwd=ROOT, text=True)))


@pages_with("sh")
def test_commands_name_real_flags_and_files(page, pytest_flags):
    """Also those that are not run."""
    for command in (command for block in blocks(page, "sh") for command in commands(block)):
        words = shlex.split(re.split(r" [#|>;&]", command.text)[0])
        for word in words:
            if word.startswith(("suites/", "scripts/", "fixtures/")):
                assert any(ROOT.glob(word.partition(":")[0].rstrip("/"))), command.text
        if "pytest" in words:
            flags = {word.partition("=")[0] for word in words[words.index("pytest") :]}
            assert {flag for flag in flags if flag.startswith("--")} <= pytest_flags, command.text
        elif "fusecheck" in words[:-1]:
            name, *arguments = words[words.index("fusecheck") + 1 :]
            parser = argparse.ArgumentParser(command.text.replace("%", "%%"))
            importlib.import_module(f"fusecheck.cli.{name}").add_arguments(parser)
            parser.parse_args(arguments)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!\w+://)([\w./-]*)#?([\w-]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
