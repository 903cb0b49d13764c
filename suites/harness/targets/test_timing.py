"""What Inductor decides by timing gets a fixed answer on a described GPU, and the Plan says so."""

import pytest
import torch
import torch.distributed._functional_collectives as collectives

from fusecheck import Case

pytestmark = pytest.mark.starts_ranks


def layer(env, mode=None):
    def fn(x, w):
        gathered = collectives.all_gather_tensor(w, 0, env.group)
        return (x @ w.t()).relu() @ gathered[: len(w)]

    x, w = (torch.randn(n, 250, device=env.device, dtype=torch.bfloat16) for n in (510, 126))
    return Case(fn, (x, w), compile={"mode": mode})


def test_autotuning_takes_the_librarys_matmul(h100):
    plan = h100.run(layer, params={"mode": "max-autotune"}, config={"shape_padding": True})
    assert [x.kind for x in plan.launches if x.is_matmul] == ["extern", "extern"]
    assert sum(note.startswith("nothing was timed") for note in plan.notes) == 2


def test_a_template_is_taken_where_the_library_is_ruled_out(h100):
    config = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    assert h100.run(layer, config=config).launch("relu").kind == "template"


def test_overlap_scheduling_goes_by_peak_rates(h100):
    config = {"aten_distributed_optimizations.enable_overlap_scheduling": True}
    plan = h100.run(layer, config=config, world_size=4)
    (graph,) = plan.graphs
    assert graph.launches[0].kind == "collective" and graph.overlapped(0)
    assert any("peak rates" in note for note in plan.notes)
