"""Running a workload under the fixes for correctness and memory alone."""

import dataclasses

from fusecheck import Case


def without_speed_fixes(workload):
    """The speed fixes generate kernels of their own, which would hide what the others do."""

    def repaired(env, **params):
        from fusecheck.scheduler.backend import compile_graph

        built = workload(env, **params)
        case = built if isinstance(built, Case) else Case(*built)
        options = {"fusecheck.fixes": ["correctness", "memory"]}
        return dataclasses.replace(case, compile={"backend": compile_graph, "options": options})

    repaired.__name__ = workload.__name__
    return repaired


def under(scheduler, workload):
    return without_speed_fixes(workload) if scheduler == "fixed" else workload
