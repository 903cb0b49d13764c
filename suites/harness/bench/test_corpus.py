"""What `scripts.corpus` makes of timings."""

from fusecheck.bench.results import KernelTime, Row, Timing
from scripts import corpus


def timing(median, generated, code, **more):
    profile = [KernelTime("gemm", median - generated), KernelTime("triton_poi_0", generated)]
    return Timing(median, median, median, code=code, profile=profile, **more)


def row(name, phase, stock, fixed):
    return Row("model", {"name": name}, phase, timings={"stock": stock, "fixed": fixed})


def test_a_step_is_its_forward_and_backward():
    stock, fixed = timing(100, 40, "a", step_peak_bytes=10), timing(110, 50, "b", step_peak_bytes=9)
    rows = [
        row("a", "forward", stock, fixed),
        row("a", "backward", timing(200, 110, "c"), timing(140, 50, "d")),
        Row("model", {"name": "b"}, "forward", problems={"fixed": "a worker process crashed"}),
    ]
    timed, failed = list(corpus.steps(rows))[2:]
    assert timed == "| model name=a | 300 | 250 | 1.200 | 1.50 | 0.80 | 0.90 |"
    assert "not timed" in failed


def test_compile_times_count_each_case_that_has_them_once():
    def compiled(name, phase, *seconds):
        return row(name, phase, *(Timing(1, 1, 1, compile_seconds=x) for x in seconds))

    rows = [
        compiled("a", "forward", 10, 40),
        compiled("a", "backward", 10, 40),
        compiled("b", "forward", 10, 10),
        compiled("c", "forward", None, None),
    ]
    assert list(corpus.compile_times(rows)) == [
        "compile time, 2 cases: 2.00 x stock's as a geometric mean, 4.00 at worst (model name=a)"
    ]


def test_tuned_variants_are_compared_over_a_whole_step():
    def phase(name, *medians):
        names = "stock", "fixed", "coordinate_descent_tuning=True", "mode=max-autotune"
        timings = {x: Timing(median, 1, 1) for x, median in zip(names, medians, strict=False)}
        return Row("model", {"name": "a"}, name, timings=timings)

    rows = [phase("forward", 100, 50, 100, 150), phase("backward", 200, 100, 100, 250)]
    assert [*corpus.beside_tuning(rows)][1:] == [
        "| model name=a | 2.000 | 1.500 | 0.750 |",
        "| Mean | 2.000 | 1.500 | 0.750 |",
    ]
    assert not [*corpus.beside_tuning([phase("forward", 100, 50)])]
