"""Running a workload under the fixes for correctness and memory alone."""

from scripts.firing import without_speed_fixes
from suites.targets import is_described


def under(scheduler, workload):
    return without_speed_fixes(workload) if scheduler == "fixed" else workload


def check_results(fusion, workload, params, scheduler, defect, failing, raises="differ from eager"):
    """Stock fails on the releases `failing`. Everything else gives eager's results."""
    with fusion.known_defect(defect, releases=failing, when=scheduler == "stock", raises=raises):
        interpret = is_described(fusion)
        plan = fusion.run(workload, params=params, scheduler=scheduler, interpret=interpret)
        assert plan.matches_eager
