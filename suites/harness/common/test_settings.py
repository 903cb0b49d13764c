"""`[tool.fusecheck]`, and what the plugin costs a project that does not use it."""

import argparse
import json
import sys

import pytest

from fusecheck import UsageError, cli
from fusecheck.cli.options import add_workload_options, run_arguments
from fusecheck.common import settings
from suites.harness.conftest import ROOT

TABLE = (ROOT / "docs/settings.md").read_text().partition("```toml\n")[2].partition("```")[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timout = 5", "has no setting 'timout'; did you mean 'timeout'"),
        ("all_ranks = true", "did you mean 'all-ranks'"),
        ("timeout = '5'", "timeout must be a positive number of seconds, not '5'"),
        ("timeout = true", "timeout must be"),
        ("timeout = 0", "timeout must be"),
        ("timeout = nan", "timeout must be"),
        ("all-ranks = 'yes'", "all-ranks must be true or false"),
        ("unused = ['fail']", 'unused must be "report", "fail" or "ignore"'),
        ("golden = ''", "golden must be the path of a folder"),
        ("golden = '.'", "golden must be a folder of its own"),
        ("golden = 'pyproject.toml/x'", "golden must be a folder of its own"),
        ("target = h100", "cannot read .*line 2"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(tmp_path, line, message):
    (file := tmp_path / "pyproject.toml").write_text(f"[tool.fusecheck]\n{line}\n")
    with pytest.raises(UsageError, match=message) as raised:
        settings.load(tmp_path)
    assert str(file) in str(raised.value)


def test_the_nearest_table_within_the_repository_holds(tmp_path):
    table = "[tool.fusecheck]\r\ntarget = 'gpus/mine.json'\r\n"
    (tmp_path / "pyproject.toml").write_bytes(table.encode("utf-8-sig"))
    (package := tmp_path / "package").mkdir()
    (package / "pyproject.toml").write_text("[project]\ndependencies = ['fusecheck']")
    assert settings.load(package).target == str(tmp_path / "gpus/mine.json")
    (package / ".git").mkdir()
    assert settings.load(package) == settings.Settings()


def test_commands_take_settings_and_flags_win(project, capsys):
    def parsed(*words):
        add_workload_options(parser := argparse.ArgumentParser())
        arguments = run_arguments(options := parser.parse_args(words))
        return options.target, arguments["timeout"], arguments["all_ranks"]

    project.makepyprojecttoml(TABLE)
    assert parsed() == ("cpu", 300, True)
    assert parsed("--target=h100", "--timeout=7", "--no-all-ranks") == ("h100", 7, False)
    project.makepyprojecttoml(TABLE + "timout = 5")
    assert cli.main(["explain", "model.py:seam"]) == 2
    assert "has no setting 'timout'" in capsys.readouterr().err
    assert cli.main(["review"]) == 0


@pytest.mark.starts_ranks
def test_the_plugin_takes_settings_and_flags_win(project):
    project.makepyprojecttoml(TABLE)
    project.makepyfile(
        test_a="""
        from fusecheck import Runner
        from suites.harness.plans import fused

        def test(fusion, monkeypatch):
            def run(runner, workload, timeout, all_ranks, **rest):
                print("\\nasked for", runner.target, timeout, all_ranks)
                return fused()

            monkeypatch.setattr(Runner, "run", run)
            fusion.assert_golden(fusion.run(print))
        """
    )
    result = project.runpytest_subprocess("-s", "--update-golden")
    result.stdout.fnmatch_lines(["asked for cpu 300.0 True", "*1 passed*"])
    assert (project.path / "tests/plans/test_a/test.h100.txt").exists()
    flags = "--fusion-target=h100", "--fusion-timeout=7", "--no-fusion-all-ranks"
    result = project.runpytest_subprocess("-s", *flags)
    result.stdout.fnmatch_lines(["asked for h100 7.0 False", "*1 passed*"])

    project.makepyprojecttoml(TABLE.replace("cpu", "h10"))
    result = project.runpytest_subprocess()
    result.stdout.fnmatch_lines(["no target 'h10'*", "The target is set in *pyproject.toml."])
    project.makepyprojecttoml(TABLE + "timout = 5")
    result = project.runpytest_subprocess()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*pyproject.toml has no setting 'timout'*"])


WATCHER = """
import json, os, sys

started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))

def pytest_unconfigure():
    with open(os.environ["SEEN"], "a") as seen:
        ours = [name for name in sys.modules if name.split(".")[0] in ("fusecheck", "torch")]
        print(json.dumps([ours, "fusecheck/targets" in str(started)]), file=seen)
"""


@pytest.mark.starts_ranks
@pytest.mark.parametrize("workers", [0, 1])
def test_an_unrelated_run_pays_nothing(project, monkeypatch, tmp_path, workers):
    monkeypatch.setenv("SEEN", str(seen := tmp_path / "seen"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    project.makeconftest(WATCHER)
    project.makepyfile("def test(): assert 1 + 1 == 2")
    before = set(project.path.rglob("*"))

    result = project.run(sys.executable, "-m", "pytest", f"-n{workers}", "-pno:cacheprovider")
    result.assert_outcomes(passed=1)
    lines = [*result.outlines, *result.errlines]
    assert not [x for x in lines if "fusecheck" in x and not x.startswith(("plugins:", "rootdir:"))]
    assert {path.name for path in set(project.path.rglob("*")) - before} <= {"stdout", "stderr"}
    modules, probed_for_gpus = zip(*map(json.loads, seen.read_text().splitlines()), strict=True)
    assert not any(probed_for_gpus)
    light = ["plugin", "common", "common.settings", "common.errors"]
    light += ["pytest_plugin", "pytest_plugin.shared_flags"]
    light += [f"pytest_plugin.{x}" for x in ("hooks", "startup", "collection", "xdist_watchdog")]
    assert set().union(*modules) == {"fusecheck", *(f"fusecheck.{name}" for name in light)}
