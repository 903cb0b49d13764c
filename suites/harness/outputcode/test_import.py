"""Logs and output code, as people save and paste them."""

import itertools
import sys
from pathlib import Path

import pytest
import torch

from fixtures.defects import seams, shards
from fixtures.defects.misses import PROGRAMS, missed_fusion
from fusecheck import FusecheckError, Plan, UsageError, cli
from fusecheck.outputcode import logs
from fusecheck.outputcode.importer import import_plan

pytestmark = pytest.mark.starts_ranks

PREFIX = (
    "[rank{0}]:V1225 13:07:35.325000 981{0} torch/_inductor/graph.py:2371] [0/0] [__output_code] "
)


def logged(plan, rank=0):
    texts = (f"Output code: \n{g.code}\nOutput code written to: /tmp/c.py" for g in plan.graphs)
    return [PREFIX.format(rank) + line for text in texts for line in text.split("\n")]


def shape(plan):
    return [
        (graph.phase, graph.allocations, [(x.kind, x.is_kernel and x.name) for x in graph.launches])
        for graph in plan.graphs
    ]


@pytest.fixture
def imported(tmp_path):
    def load(content):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return import_plan(tmp_path / "log")

    return load


@pytest.fixture(scope="module")
def seam(h100):
    config = {"graph_partition": True}
    return h100.run(seams.async_tensor_parallel, world_size=4, config=config, scheduler="fixed")


@pytest.mark.parametrize(
    ("workload", "params"),
    [
        (seams.tensor_parallel, {}),
        (seams.sequence_parallel, {}),
        (shards.shard_norm_quant, {}),
        (shards.unbacked_norm_quant, {}),
        *((missed_fusion, {"cause": cause}) for cause in (*PROGRAMS, "mix_order")),
    ],
    ids=lambda value: getattr(value, "__name__", None) or value.get("cause", ""),
)
def test_a_log_gives_the_launches_of_a_capture(h100, imported, workload, params):
    live = h100.run(workload, params=params, scheduler="fixed")
    assert shape(imported("\n".join(logged(live)))) == shape(live)


def test_ops_and_bytes_of_a_seam_agree_too(seam, imported):
    plan = imported(seam.code)
    assert [(x.ops, x.bytes) for x in plan.kernels] == [(x.ops, x.bytes) for x in seam.kernels]
    assert "cannot tell why a fusion was missed" in plan.notes[0]


FORMS = {
    "crlf and bom": lambda lines: b"\xef\xbb\xbf" + "\r\n".join(lines).encode(),
    "utf-16": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "utf-16 without bom": lambda lines: "\n".join(lines).encode("utf-16-le"),
    "colour": lambda lines: "\n".join(f"\x1b[1;36m(Worker_TP0 pid=7)\x1b[0;0m {x}" for x in lines),
    "time": lambda lines: "\n".join(f"2026-12-25T13:07:35.1234567Z {x}" for x in lines),
    "noise": lambda lines: "\nstep 3: loss.run(1) \xff\n".join(lines).encode("latin-1"),
    "trimmed": lambda lines: "\n".join(line.rstrip() for line in lines),
    "bare, in a fence": lambda lines: (
        "See:\n```python\n"
        + "\n".join("[rank0]: " + line.partition("code] ")[2] for line in lines[1:-1])
        + "\n```\nThanks"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_as_people_save_it(seam, imported, form):
    assert shape(imported(FORMS[form](logged(seam)))) == shape(seam)


def test_interleaved_ranks(seam, h100, imported):
    other = h100.run(missed_fusion)
    turns = itertools.zip_longest(logged(other, rank=2), logged(seam), fillvalue="")
    plan = imported("\n".join(itertools.chain.from_iterable(turns)))
    assert [(rank.rank, len(list(rank.launches()))) for rank in plan.ranks] == [(0, 4), (2, 2)]
    assert not plan.ranks_agree


@pytest.mark.parametrize(
    "keep",
    [
        lambda line: "tmp" not in line and "'''" not in line[:4],
        lambda line: "= async_compile.triton(" in line or line.startswith("def triton_"),
        lambda line: ".run(" in line,
    ],
    ids=["bodies cut", "definitions only", "launches only"],
)
def test_an_excerpt_gives_its_kernels_and_says_that_it_is_one(seam, imported, keep):
    lines = (line[:200] if keep(line) else "..." for line in seam.code.split("\n"))
    plan = imported("\n".join(line for line, _ in itertools.groupby(lines)))
    assert [x.kind for x in plan.kernels] == ["pointwise", "reduction"]
    assert "were cut out" in plan.notes[-1]


def test_nothing_is_executed(seam, imported, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    imported(f"{trap}\n{seam.code}".replace("args.clear()", f"s = {trap}; t = 9**9**9**9"))
    assert not (tmp_path / "ran").exists()


def test_other_files_are_refused(imported, tmp_path):
    with pytest.raises(FusecheckError, match="holds no output code"):
        imported("step 1: loss 3.2\n")
    with open(tmp_path / "log", "wb") as sparse:
        sparse.truncate(logs.SIZE_LIMIT + 1)
    with pytest.raises(UsageError, match="over the limit of 4 GiB"):
        import_plan(tmp_path / "log")


PROGRAM = """
import sys, torch
assert sys.argv[1:] == ["--save", "a b"]
x = torch.randn(8, 64, requires_grad=True)
torch.compile(lambda x: (x @ x.T).softmax(-1))(x).sum().backward()
sys.exit(3)
"""


def test_a_real_programs_log_trace_and_debug_folder_match_its_recording(
    project, command, monkeypatch
):
    project.makepyfile(train=PROGRAM)
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    monkeypatch.setenv("TORCH_LOGS", "output_code")
    monkeypatch.setenv("TORCH_TRACE", "trace")
    monkeypatch.setenv("TORCH_COMPILE_DEBUG", "1")
    result = command("run", "--save=plan.json", "train.py", "--save", "a b")
    assert result.ret == 3
    live = Plan.load("plan.json")
    assert [graph.phase for graph in live.graphs] == ["forward", "backward"]
    Path("log").write_text(result.stderr.str())
    for source in ("log", "trace", "torch_compile_debug"):
        assert shape(import_plan(Path(source))) == shape(live), source
    assert cli.main(["diff", "plan.json", "log"]) == 0


def test_recording_a_module_under_torchrun(project):
    project.makepyfile(job="import torch\ntorch.compile(lambda x: x @ x)(torch.ones(4, 4))")
    result = project.run(
        *(
            "env",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
            sys.executable,
            "-m",
            "torch.distributed.run",
        ),
        *("--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=x"),
        *("--rdzv-conf=store_type=file", f"--rdzv-endpoint={project.path}/rendezvous"),
        *("-m", "fusecheck", "run", "-m", "job"),
    )
    assert result.stderr.str().count("saved as fusecheck-plan.json") == 1
    plan = Plan.load("fusecheck-plan.json")
    assert ([rank.rank for rank in plan.ranks], plan.torch) == ([0, 1], torch.__version__)


def test_a_program_that_compiles_nothing_is_an_error(project, command):
    project.makepyfile(idle="print('hello')")
    result = command("run", "idle.py")
    assert (result.ret, result.outlines) == (1, ["hello"])
    result.stderr.fnmatch_lines(["*nothing was compiled*"])
