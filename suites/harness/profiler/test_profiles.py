"""Traces of `samples/programs/profiled.py` from an H100 with torch 2.11, alone or beside a Plan.

The programs shared the GPU. In all traces but `clip`, another process holds up one matmul.
"""

import gzip
import json
import re
from pathlib import Path

import pytest

from fusecheck import Plan, cli
from fusecheck.profiler import importer
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import run_program
from suites.harness.plans import INSTALLED, fused

SAMPLES = Path(__file__).parents[1] / "samples"
PLAIN = SAMPLES / "profiles" / "plain.json.gz"
CLIP = SAMPLES / "profiles" / "clip.json.gz"
TEXT = gzip.decompress(PLAIN.read_bytes()).decode()


@pytest.fixture
def run(capsys):
    def run(*words):
        status, said = cli.main([*map(str, words)]), capsys.readouterr()
        return status, said.out + said.err

    return run


def edited(folder, edit, name="edited.json"):
    trace = json.loads(gzip.decompress(CLIP.read_bytes()))
    trace["traceEvents"] = [x for event in trace["traceEvents"] for x in edit(event)]
    (folder / name).write_text(json.dumps(trace))
    return folder / name


def is_matmul(event):
    return event.get("cat") == "kernel" and "nvjet" in event["name"]


def test_explain_gives_one_measured_step(run):
    status, said = run("explain", PLAIN)
    assert status == 0 and "(measured)" in said.splitlines()[0]
    assert "6x mm (matmuls)" in said and "a typical one of the 3 steps" in said


SAVED_AS = {
    "plain": str.encode,
    "with a byte order mark": lambda text: text.encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "on one line": lambda text: json.dumps(json.loads(text)).encode(),
    "with sorted keys": lambda text: json.dumps(
        json.loads(text), indent=1, sort_keys=True
    ).encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_the_way_that_a_trace_was_saved_does_not_matter(run, tmp_path, way):
    (path := tmp_path / "trace").write_bytes(SAVED_AS[way](TEXT))
    assert run("explain", path)[1].replace(str(path), str(PLAIN)) == run("explain", PLAIN)[1]


def test_a_folder_of_ranks_gives_its_last_profile_and_slowest_rank(run, tmp_path):
    for step, rank in [(9, 0), (10, 0), (10, 1)]:
        (folder := tmp_path / f"iteration_{step}").mkdir(exist_ok=True)
        factor = 1 + rank

        def slowed(event, factor=factor):
            return [event | {x: event[x] * factor for x in ("ts", "dur") if x in event}]

        edited(folder, slowed, f"rank{rank}_trace.json")
    status, said = run("explain", tmp_path)
    assert status == 0 and "on rank 1, the slowest" in said and "a profile of 2 ranks" in said
    (folder / "rank2_trace.json").write_text("")
    status, said = run("explain", tmp_path)
    assert status == 2 and "rank2_trace.json is cut short" in said


def test_a_profile_is_saved_as_a_plan(run, tmp_path):
    saved = json.loads(run("explain", PLAIN, "--json", "--save", tmp_path / "plan.json")[1])
    assert Plan.load(tmp_path / "plan.json").step.microseconds == saved["step"]["microseconds"] > 0


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (TEXT[: len(TEXT) // 2].encode(), "cut short"),
        (PLAIN.read_bytes()[:-2000], "cut short"),
        (b'{"traceEvents": []}', "has no GPU kernel"),
        (b'{"traceEvents": 7}', "is not a trace of torch.profiler"),
        (re.sub(r'"cat": ?"kernel"', '"cat": "other"', TEXT).encode(), "lacks all kernels"),
    ],
    ids=["cut", "cut gzip", "empty", "no list", "copies alone"],
)
def test_a_trace_that_was_not_understood_gives_no_verdict(run, tmp_path, content, told):
    (tmp_path / "trace.json").write_bytes(content)
    status, said = run("diff", PLAIN, tmp_path / "trace.json")
    assert status == 2 and told in said and "no regression" not in said


def test_a_trace_past_the_limit_is_refused(run, monkeypatch):
    monkeypatch.setattr(importer, "SIZE_LIMIT", 1000)
    status, said = run("explain", PLAIN)
    assert status == 2 and "over the limit" in said


def test_two_profiles_are_judged_by_their_times(run):
    assert run("diff", PLAIN, PLAIN)[0] == 0
    status, said = run("diff", CLIP, PLAIN)
    assert status == 1 and "the step took 1.69 times as long\n  mm: 6 -> 6 kernels" in said


def test_a_plan_without_a_step_gives_no_verdict(run, tmp_path):
    fused().save(tmp_path / "plan.json")
    status, said = run("diff", tmp_path / "plan.json", PLAIN)
    assert status == 2 and "has no priced step" in said


@pytest.fixture(scope="module")
def captured(h100, tmp_path_factory):
    if not INSTALLED.startswith("2.11."):
        pytest.skip("the traces have the kernels of torch 2.11")
    folder = tmp_path_factory.mktemp("plans")

    def captured(*words):
        if not (path := folder / f"{'-'.join(words)}.json").exists():
            program = ProgramRequest.of(
                [SAMPLES / "programs" / "profiled.py", "-", *words], "stock", 3
            )
            run_program(h100, program).save(path)
        return path

    return captured


@pytest.mark.starts_ranks
@pytest.mark.parametrize("trace", ["plain", "kernels_only", "cuda_graphs", "clip"])
def test_a_plan_matches_its_real_run_launch_by_launch(run, captured, trace):
    plan = captured("plain" if trace == "kernels_only" else trace)
    status, said = run("diff", plan, SAMPLES / "profiles" / f"{trace}.json.gz", "--json")
    rows = json.loads(said)["launches"]
    assert len(rows) > 15 and all(row["estimated"] and row["measured"] for row in rows)
    matmuls = [row for row in rows if row["launch"].endswith("mm")]
    close = [row["estimated"] == pytest.approx(row["measured"], rel=0.05) for row in matmuls]
    assert (status, sum(close), len(close)) == ((0, 5, 5) if trace == "clip" else (1, 4, 5))


@pytest.mark.starts_ranks
def test_what_the_real_run_adds_or_lacks_is_told(run, captured, tmp_path):
    status, said = run("diff", captured("plain"), CLIP)
    assert status == 1 and "that the plan lacks" in said and "_foreach_mul_" in said
    plan = captured("clip")
    slower = edited(tmp_path, lambda x: [x | {"dur": 2 * x["dur"]} if is_matmul(x) else x])
    status, said = run("diff", slower, plan)
    assert status == 1 and "times as long as estimated" in said
    status, said = run("diff", plan, edited(tmp_path, lambda x: [x] * (not is_matmul(x))))
    assert status == 2 and "cannot rule out a regression" in said and "no regression" not in said
