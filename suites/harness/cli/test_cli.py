import json

import pytest

from fusecheck import RankError, UsageError, cli
from suites.harness.conftest import ROOT

pytestmark = pytest.mark.starts_ranks

SHARDS = ROOT / "fixtures" / "defects" / "shards.py"
SEAM = f"{SHARDS}:shard_norm_quant"


def test_json_is_alone_on_standard_output(command, project):
    project.makepyfile(**{
        "my work": """
            import torch
            print("noise")
            def chatty(env, shape=None, name=None):
                assert (shape, name) == ((4, 256), "a b;$HOME")
                return (lambda x: x.softmax(-1)), (torch.randn(shape, device=env.device),)
        """
    })  # fmt: skip
    result = command(
        *("explain", "my work.py:chatty", "--target=h100", "--world-size=4", "--json"),
        *("--param", "shape=4,256", "--param", "name=a b;$HOME"),
    )
    assert result.ret == 0
    plan = json.loads(result.stdout.str())
    expected = {"format": 3, "target": "h100", "scheduler": "stock", "world_size": 4}
    assert plan.items() >= {**expected, "ranks_agree": True, "matches_eager": None}.items()
    (graph,) = plan["graphs"]
    assert (graph["phase"], graph["allocations"], graph["peak_bytes"]) == ("inference", 1, 4096)
    assert [(x["kind"], x["bytes"]) for x in graph["launches"]] == [("reduction", 8192)]


def test_the_caller_imports_no_torch(h100):
    assert type(h100.run(SEAM).torch) is str  # Unpickling torch's own version type would import it.


def test_fixes_are_listed_with_their_status(capsys):
    assert cli.main(["fixes", "--json"]) == 0
    statuses = {fix["name"]: fix["status"] for fix in json.loads(capsys.readouterr().out)["fixes"]}
    assert statuses["symbolic_rows"] == "active"
    assert "hook missing" not in statuses.values()


def test_checks_and_suggestions_from_the_command_line(warm_rank, capsys):
    words = f"{SHARDS}:unbacked_norm_quant", "--target=h100", "--param=tokens=[16]"
    checks = "--interpret", "--compile-kernels", "--suggest"
    assert cli.main(["explain", *words, "--param=hidden=256", *checks]) == 0
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        ["*registers*", "*symbolic_size*", "results match eager", "  --scheduler fixed removes *"]
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([str(SHARDS)], "name a workload as FILE:NAME"),
        ([f"{SHARDS.with_name('shard.py')}:x"], "did you mean"),
        ([SEAM, "--world-size=0"], "whole number from 1"),
    ],
)
def test_wrong_usage_exits_with_2(capsys, args, message):
    assert cli.main(["explain", *args]) == 2
    assert message in capsys.readouterr().err


def test_a_workload_that_raises_exits_with_1(command, project):
    project.makepyfile(broken="def load(env):\n    raise OSError('no weights')")
    result = command("explain", "broken.py:load", "--target=h100", "--json")
    assert (result.ret, result.outlines) == (1, [])
    result.stderr.fnmatch_lines(
        ["*OSError: no weights", "rank at fault: 0", '*broken.py", line 2*']
    )
    assert len(result.errlines) < 10


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        (SEAM + "s", {}, "no workload 'shard_norm_quants'; did you mean 'shard_norm_quant'"),
        (SEAM, {"params": {"row": "ceil"}}, "no parameter 'row'; did you mean 'rows'"),
        (SEAM, {"config": {"combo_kernel": True}}, "did you mean 'combo_kernels'"),
        (SEAM, {"config": {"combo_kernels": "false"}}, "takes a bool, not 'false'"),
        (SEAM, {"scheduler": "fixd"}, "did you mean 'fixed'"),
        (lambda env: None, {}, r"must return \(fn, args\)"),
    ],
)
def test_mistakes_are_named(h100, workload, options, message):
    with pytest.raises(UsageError, match=message):
        h100.run(workload, **options)


def test_a_file_that_does_not_parse(h100, tmp_path):
    (tmp_path / "typo.py").write_text("def f(:\n")
    with pytest.raises(RankError, match=r"(?s)typo.py.*SyntaxError"):
        h100.run(f"{tmp_path}/typo.py:f")
