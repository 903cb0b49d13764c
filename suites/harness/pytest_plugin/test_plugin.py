"""The plugin as a user meets it, in a project of their own."""

import shlex

import pytest

pytestmark = pytest.mark.starts_ranks

PRELUDE = "import pytest\nfrom suites.harness.plans import fused, split\n"


def test_from_a_missing_golden_file_to_a_caught_split(project):
    test = """
        import torch

        def seam(env):
            def fn(x):
                mean = x.pow(2).mean({dims}, keepdim=True)
                return (x * mean).clamp(-1, 1)
            return fn, (torch.randn(512, 512, device=env.device),)

        def test_seam(fusion):
            fusion.assert_golden(fusion.run(seam))
    """
    project.makepyfile(test_mine=test.format(dims="-1"))
    missing = project.runpytest_subprocess("--fusion-target=h100")
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(
        ["fusecheck: target h100, torch 2*, triton 3*", "*no golden file*"]
    )
    accept = next(line for line in missing.outlines if "to accept: " in line)
    project.runpytest_subprocess(*shlex.split(accept.partition("pytest ")[2])).assert_outcomes(
        passed=1
    )

    project.makepyfile(test_mine=test.format(dims="(0, 1)"))
    caught = project.runpytest_subprocess("--fusion-target=h100")
    caught.assert_outcomes(failed=1)
    caught.stdout.fnmatch_lines(["*this kernel split into*", "*output code: *.py", "*to accept: *"])


def test_parallel_updates_lose_nothing(project, monkeypatch):
    tests = [
        f'def test_{i}(fusion):\n    fusion.assert_inline(split(), "")  # é\n'
        f"    fusion.assert_inline(\n        {i},\n        expected='''old\n''',\n    )\n"
        "    fusion.assert_golden(split())\n    fusion.assert_golden(fused(), name='other')\n"
        for i in range(40)
    ]
    source = project.makepyfile(test_many=PRELUDE + "\n".join(tests))
    before = source.read_bytes()
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "0")
    project.runpytest_subprocess("-q", "--tb=no").assert_outcomes(failed=40)
    assert source.read_bytes() == before

    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    update = project.runpytest_subprocess("-n", "4")
    update.stdout.fnmatch_lines(["updated 80 golden files", "updated 80 inline expectations"])
    monkeypatch.delenv("EXPECTTEST_ACCEPT")
    project.runpytest_subprocess().assert_outcomes(passed=40)
    assert source.read_text().count('pointwise: add, clamp""")  # é') == 40


@pytest.mark.parametrize("text", ['say "hi"', 'back\\slash\nand """ quotes', "naïve\r\x00", "{x}"])
def test_any_text_survives_an_inline_update(project, text):
    source = project.path / "test_text.py"
    source.write_bytes(f"def test(fusion):\r\n    fusion.assert_inline({text!r}, '')\r\n".encode())
    project.runpytest_subprocess("--update-golden").assert_outcomes(passed=1)
    project.runpytest_subprocess().assert_outcomes(passed=1)
    assert source.read_bytes().count(b"\n") == source.read_bytes().count(b"\r\n")


def test_one_literal_cannot_hold_two_texts(project):
    source = project.makepyfile("""
        import pytest
        @pytest.mark.parametrize("n", [1, 2])
        def test(fusion, n):
            fusion.assert_inline(n, "1")
    """)
    before = source.read_text()
    result = project.runpytest_subprocess("--update-golden")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*was not updated: its tests need different texts*"])
    assert source.read_text() == before


def test_a_gpu_can_be_required(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.makepyfile("def test(): assert 1 + 1 == 2")
    for options in (["--require-gpu"], ["--require-gpu", "-n", "2"], ["--fusion-target=cuda"]):
        result = project.runpytest_subprocess(*options)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines(["*no GPU for the cuda target: *"])


def test_verdicts_of_the_fixture(project):
    project.makepyfile("""
        import time
        import pytest, torch

        def uneven(env):
            x = torch.ones(64, device=env.device)
            return (lambda x: x.sin() if env.rank < 3 else x.sum()), (x,)

        def test_ranks_differ(fusion):
            fusion.run(uneven, world_size=4)

        def test_ranks_are_expected_to_differ(fusion):
            plan = fusion.run(uneven, world_size=4, ranks_may_differ=True)
            assert str(plan).startswith("ranks 0, 1, 2:")

        def test_defect_is_there(fusion):
            plan = fusion.run(uneven)
            with fusion.known_defect("two kernels", releases=[plan.release]):
                plan.assert_kernel_count(0)

        def test_defect_is_gone(fusion):
            plan = fusion.run(uneven)
            with fusion.known_defect("two kernels", releases=[plan.release]):
                plan.assert_kernel_count(1)

        def test_defect_is_new(fusion):
            plan = fusion.run(uneven)
            with fusion.known_defect("two kernels", releases=["1.0"]):
                plan.assert_kernel_count(0)

        def test_misspelt(fusion):
            fusion.run(uneven, params={"token": 3})

        @pytest.mark.fusion_timeout(1)
        def test_too_slow(fusion):
            fusion.run(lambda env: time.sleep(60))
    """)
    result = project.runpytest_subprocess("--fusion-target=h100")
    result.assert_outcomes(passed=2, failed=5)
    result.stdout.fnmatch_lines(
        [
            "*rank 3 (+) against rank 0 (-)*",
            "*the known defect is gone*",
            "*expected 0 kernels, found 1*",
            "*uneven has no parameter 'token'*",
            "*timed out after 1 s*",
            "*time.sleep(60)*",
        ]
    )
    result.stdout.no_fnmatch_line("*fusecheck/runner.py*")
