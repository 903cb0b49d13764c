"""Small workloads, and faults put into their generated kernels."""

import re

import torch

from fixtures.models.layers import randn


def applied(fn, *shapes, grad=False):
    return lambda env: (
        fn,
        [randn(env, *shape, dtype=torch.float32, grad=grad) for shape in shapes],
    )


def sabotaged(workload, pattern, replacement):
    """Edits each kernel as it is generated, in this run only."""

    def with_fault(env):
        from torch._inductor.codegen.triton import TritonKernel

        stock = getattr(TritonKernel.codegen_kernel, "stock", TritonKernel.codegen_kernel)

        def codegen_kernel(*args, **kwargs):
            code = stock(*args, **kwargs)
            is_this_run = torch.distributed.group.WORLD is env.group
            return re.sub(pattern, replacement, code) if is_this_run else code

        codegen_kernel.stock = stock
        TritonKernel.codegen_kernel = codegen_kernel
        return workload(env)

    return with_fault
