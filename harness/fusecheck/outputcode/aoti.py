"""AOTInductor's C++ wrapper, rewritten as the Python that has the same launches."""

import re

_RUN = re.compile(r"::run_impl\(.*?\n\} // [\w:]*run_impl", re.DOTALL)
_CALL = re.compile(
    r"\bcall_(?P<triton>\w+)\("
    r"|^\s*(?P<cpp>cpp_\w+)\("
    r"|\baoti_torch_(?:cpu|cuda)_(?P<library>\w+)\("
    r"|\baoti_torch_(?P<shim>copy_|clone|index_put_out|scatter\w*_out|proxy_executor_call_function)\("
    r"|\baoti_torch_(?P<allocation>empty_strided)\("
    r"|Original ATen: \[(?P<ops>.*)\]",
    re.MULTILINE,
)
_COLLECTIVE = "_c10d_functional_"


def as_python(wrapper: str) -> str:
    """Sizes are left out. If the wrapper is cut short, so is the result."""
    run = _RUN.search(wrapper)
    calls, kernels, ops = list[str](), dict[str, str](), "custom"
    for found in _CALL.finditer(run[0] if run else wrapper.partition("::run_impl(")[2]):
        name = found[found.lastgroup or 0]
        if found["ops"] is not None:
            ops = found["ops"].split(", ")[-1].rpartition(".")[2] or "custom"
        elif found["triton"] or found["cpp"]:
            language = "triton" if found["triton"] else "cpp"
            kernels[name] = f"{name} = async_compile.{language}('{name}', '''\n# {name}\n''')"
            calls.append(name + ".run" * bool(found["triton"]) + "()")
        elif found["allocation"]:
            calls.append(f"buf{len(calls)} = empty_strided_cuda((), (), torch.uint8)")
        elif name.startswith(_COLLECTIVE):
            calls.append(f"torch.ops._c10d_functional.{name.removeprefix(_COLLECTIVE)}.default()")
        elif name.startswith("proxy"):  # The wrapper knows such an op only by its number.
            calls.append(f"torch.ops.aoti.{ops}.default()")
        elif not re.search(r"guard|stream", name):
            calls.append(f"torch.ops.aten.{name}.default()")
    body = (f"    {line}" for line in (*calls, *["return ()"] * bool(run)))
    return "\n".join(["# AOT ID: ['0_inference']", *kernels.values(), "def call(args):", *body])
