"""Replacing the dispatcher's kernels."""

import torch

from fusecheck.targets.overrides import overridden


def test_overrides_nest_and_each_gives_back_the_one_before():
    x = torch.ones(1)
    with overridden("CPU", {"aten::sinc": lambda x: x * 2}):
        with overridden("CPU", {"aten::sinc": lambda x: x * 3}):
            assert x.sinc().item() == 3
        assert x.sinc().item() == 2
    assert abs(x.sinc().item()) < 1e-6
