"""Goes through torch's own lists of collectives and of modules. Prints those that fail."""

import sys
import warnings

import torch
import torch.distributed as dist
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

warnings.simplefilter("ignore")
dist.init_process_group("nccl")
torch.compile(torch.sin)(torch.randn(8, device="cuda"))
ranks, world = dist.get_world_size(), dist.group.WORLD


def argument(op, declared, device):
    kind, name, tensor = str(declared.real_type), declared.name, torch.ones(ranks, device=device)
    by_name = {"group_size": ranks, "reduce_op": "sum", "group_name": world.group_name}
    if name in by_name and "c10d.ReduceOp" not in kind:
        return by_name[name]
    by_type = {
        "Tensor": tensor,
        "List[Tensor]": [tensor],
        "List[List[Tensor]]": [[tensor.clone() for _ in range(ranks)]],
        "Optional[Tensor]": None,
        "bool": False,
        "int": 0,
        "ProcessGroup": world.boxed(),
        "ReduceOp": torch.classes.c10d.ReduceOp(),
    }
    if name == "out":
        return tensor.new_empty(ranks * ranks if "gather" in op.name() else 1)
    return by_type.get(kind.rpartition(".")[2], [1] * ranks)


def call_collective(name, device):
    namespace, _, short = name.partition("::")
    op = getattr(getattr(torch.ops, namespace), short).default
    given = [
        (x, argument(op, x, device)) for x in op._schema.arguments if not x.has_default_value()
    ]
    op(*(v for x, v in given if not x.kwarg_only), **{x.name: v for x, v in given if x.kwarg_only})


def run_module(info, sample):
    made, given = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).to("cuda", torch.float32)
    results = tree_leaves(module(*given.args, **given.kwargs))
    if losses := [x.sum() for x in results if torch.is_tensor(x) and x.requires_grad]:
        sum(losses).backward()


def attempt(name, function, *args):
    try:
        function(*args)
        print("works:", name)
    except Exception as error:
        print("FAILS:", name, repr(error)[:200])


for name in torch._C._dispatch_get_all_op_names():
    if name.startswith(("c10d::", "_c10d_functional")):
        for device in ("cuda", "cpu"):
            attempt(f"{name} {device}", call_collective, name, device)
for info in module_db:
    samples = info.module_inputs_func(info, "cuda", torch.float32, True, True)
    for sample in samples[:: max(1, len(samples) // int(sys.argv[1]))]:
        attempt(info.name, run_module, info, sample)
