"""Running a workload under the fixes for correctness and memory alone."""

import dataclasses

from fusecheck import Case
from suites.targets import is_described


def without_speed_fixes(workload, *kept):
    """The speed fixes generate kernels of their own, which would hide what the others do."""

    def repaired(env, **params):
        from fusecheck.scheduler.backend import compile_graph

        built = workload(env, **params)
        case = built if isinstance(built, Case) else Case(*built)
        options = {"fusecheck.fixes": ["correctness", "memory", *kept]}
        return dataclasses.replace(case, compile={"backend": compile_graph, "options": options})

    repaired.__name__ = workload.__name__
    return repaired


def under(scheduler, workload):
    return without_speed_fixes(workload) if scheduler == "fixed" else workload


def check_results(fusion, workload, params, scheduler, defect, failing, raises="differ from eager"):
    """Stock fails on the releases `failing`. Everything else gives eager's results."""
    with fusion.known_defect(defect, releases=failing, when=scheduler == "stock", raises=raises):
        interpret = is_described(fusion)
        plan = fusion.run(workload, params=params, scheduler=scheduler, interpret=interpret)
        assert plan.matches_eager
