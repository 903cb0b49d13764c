"""`fusecheck bench`: its options and reports anywhere, and its measurements on a GPU."""

import json
from unittest.mock import Mock

import pytest

from fusecheck.bench import run
from fusecheck.bench.results import KernelTime, Report, Row, Timing
from fusecheck.bench.table import as_table, kernel_differences
from fusecheck.cli import bench, main
from fusecheck.common.errors import UsageError
from fusecheck.targets.gpus import Found, find_gpus

NORM = "fixtures/defects/norm_backwards.py:rms_norm"


def report():
    def row(params, stock, fixed, /, **problems):
        times = {"stock": stock, "fixed": fixed, "copy": 10}
        timings = {name: Timing(x, x - 1, x + 1, kernels=2) for name, x in times.items() if x}
        return Row("a|b $x$", params, "backward", 100, timings, problems)

    rows = [row({"n": 1}, 40, 10), row({"n": 2}, 12, 12), row({}, None, 11, stock="it is wrong")]
    return Report("H100", "2.11.0", 50, rows)


@pytest.fixture
def asked(monkeypatch):
    """The trials that the command hands on. It gets `report()` back."""
    seen = []
    monkeypatch.setattr(bench, "run", lambda trials, *options: seen.extend(trials) or report())
    return seen


def test_the_spread_is_the_quartiles():
    assert Timing.of([5, 1, 1000, 3, 2]) == Timing(3, 2, 5)


def test_the_table_has_ratios_a_mean_and_what_was_not_timed():
    lines = as_table(report()).splitlines()
    cells = [cell.strip() for cell in lines[4].split(" | ")]
    assert cells[0] == r"| a\|b $x$ n=1 backward"
    assert cells[1:6] == ["40.0 ±1.0", "10.0 ±1.0", "10.0 ±1.0", "4.00", "1.00"]
    assert "2.00 x stock" in lines[-2]
    assert lines[-1].endswith("stock was not timed: it is wrong")


def test_each_combination_of_varied_arguments_is_a_trial(asked):
    main(["bench", NORM, "--vary", "rows=1,2", "--vary", "scales=token,32", "--param", "k=(1,2)"])
    assert [trial.params for trial in asked] == [
        {"k": (1, 2), "rows": rows, "scales": scales} for rows in (1, 2) for scales in ("token", 32)
    ]


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a b.SVG", b"<?xml")])
def test_json_and_a_plot(asked, capsys, tmp_path, name, start):
    assert main(["bench", NORM, "--json", "--plot", str(tmp_path / name)]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["format"], printed["rows"][0]["timings"]["stock"]["median"]) == (1, 40)
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([NORM], "needs a GPU: no driver"),
        (["fixtures/defects/norm_backward.py:rms_norm"], "there is no file"),
        ([NORM, "--plot", "speed.gif"], "end its name in .png"),
        ([NORM, "--without", "sped"], "no fix is called 'sped'"),
        ([NORM, "--vary", "rows=()"], "lists no value"),
    ],
)
def test_wrong_usage(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(run, "find_gpus", lambda: Found((), "no driver"))
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def wrong_when_compiled(env):
    import torch

    def fn(x):
        return x + torch.compiler.is_compiling()

    return fn, (torch.ones(8, device=env.device),)


@pytest.mark.starts_ranks
def test_only_right_results_are_timed():
    if not find_gpus().gpus:
        pytest.skip("needs a GPU")
    trials = [run.Trial(NORM, {"rows": 512}), run.Trial(f"{__file__}:wrong_when_compiled")]
    result = run.run(trials, repeats=3)
    _, backward, wrong = result.rows
    assert {"eager", "stock", "fixed", "copy"} <= backward.timings.keys()
    assert backward.bytes == pytest.approx(3 * 512 * 768 * 2, rel=0.01)
    assert "differ from eager" in wrong.problems["fixed"]
    assert result.failed


def test_several_workloads_without_eager(asked):
    main(["bench", NORM, "fixtures/corpus/everyday.py:bias_gelu", "--timing-only"])
    assert [(trial.row("forward").workload, trial.timing_only) for trial in asked] == [
        ("rms_norm", True),
        ("bias_gelu", True),
    ]


@pytest.mark.parametrize(
    ("fixed_first", "order"), [(False, ["stock", "fixed"]), (True, ["fixed", "stock"])]
)
def test_either_scheduler_can_compile_first(fixed_first, order):
    entries = run.Trial(NORM, fixed_first=fixed_first).entries()
    assert list(entries) == order
    assert {name: bool(fixes) for name, (_, fixes) in entries.items()} == {
        "stock": False,
        "fixed": True,
    }


def test_a_mode_stands_for_its_options():
    options = {"max_autotune": True, "coordinate_descent_tuning": True}
    entries = run.Trial(NORM, also={"mode": "max-autotune"}).entries()
    job, fixes = entries["mode=max-autotune"]
    assert job.config == run.Trial(NORM, config=options).entries()["stock"][0].config and not fixes
    with pytest.raises(UsageError, match="not 'fast'"):
        run.Trial(NORM, also={"mode": "fast"}).entries()


@pytest.mark.extended
def test_running_out_of_memory_fails_one_row(monkeypatch, tmp_path):
    import torch

    from fusecheck.bench import measure

    executor = Mock(**{"run.side_effect": torch.OutOfMemoryError})
    monkeypatch.setattr(measure, "_executor", lambda: executor)
    monkeypatch.setattr(measure, "_measure", executor.run)
    (row,) = measure.measure(run.Trial(NORM), 3, tmp_path)
    assert "memory ran out" in row.problems["fixed"]
    assert Report("H100", "2.11", 3, [row]).failed
    executor.target.clean_up.assert_called_once()


def test_only_the_kernels_that_differ_are_listed():
    def timing(code, *kernels):
        return Timing(1, 1, 1, code=code, profile=[KernelTime("gemm", 90), *kernels])

    shared, part = KernelTime("triton_poi_0", 5, "gelu"), KernelTime("triton_red_1", 7, "sum", 6)
    merged = KernelTime("triton_blk_1", 9, "sum", 8)
    timings = {"stock": timing("a", shared, part, part), "fixed": timing("b", shared, merged)}
    lines = kernel_differences(Report("H100", "2.11", 5, [Row("mlp", {}, "forward", 0, timings)]))
    assert [" ".join(line.split()) for line in lines[1:]] == [
        "mlp: 19.0 -> 14.0 microseconds in generated kernels",
        "- 14.0 2x sum (estimated 12.0)",
        "+ 9.0 1x sum (estimated 8.0)",
    ]
