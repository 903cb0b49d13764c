"""Switching Triton's language to its interpreter for a while, with the repairs that Inductor needs.

Triton makes this choice when it is imported, and before 3.6 cannot go back. The same process has to
compile kernels too, so the switch is made here, and all that it touches is put back.
"""

import ast
import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from ...common.patches import Patches
from . import numerics, reductions

builder = interpreter.interpreter_builder


@contextmanager
def interpreted() -> Iterator[None]:
    """Within the block, calling a `triton.jit` function runs it on NumPy arrays."""
    libdevice, core = triton_helpers.libdevice, tl.core
    owners = (tl, core, tl.math, tl.tensor, tl.dtype, core.tensor_descriptor_base, libdevice)
    with Patches() as patches, np.errstate(all="ignore"):
        for owner in (*owners, builder, JITFunction):
            patches.callback(_put_back, owner, dict(vars(owner)))
        interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": core}))
        for language in (tl, core):
            language.reduce, language.associative_scan = reductions.reduce, reductions.scan
            language.inline_asm_elementwise = numerics.inline_assembly
        tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
        JITFunction.__call__ = lambda fn, *args, **kwargs: _as_python(fn)(*args, **kwargs)
        JITFunction.__get__ = lambda fn, x, owner: fn if x is None else types.MethodType(fn, x)
        for name, function in list(vars(libdevice).items()):
            if inspect.isfunction(function) and not name.startswith("_"):
                setattr(libdevice, name, numerics.libdevice_function(name))
        _repair_builder()
        _repair_helpers(patches)
        yield


def _repair_builder() -> None:
    # Inductor compiles with its own assertions on, and Triton's checks for overflow off.
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    repairs: dict[str, Callable[..., Any]] = {
        "cast_impl": numerics.cast,
        "create_fp_to_fp": numerics.cast,
        "binary_op": functools.partial(numerics.binary_op, type(builder).binary_op),
        "get_bf16": numerics.bf16_constant,
        "create_dot": numerics.dot,
        "create_erf": numerics.erf,
        "create_atomic_rmw": _atomic_update,
    }
    for name, repair in repairs.items():
        setattr(builder, name, functools.partial(repair, builder))


def _atomic_update(builder: Any, op: Any, pointers: Any, *operands: Any) -> Any:
    """Triton's interpreter takes a value and a mask for each pointer, and does not broadcast."""
    value, mask = (
        interpreter.TensorHandle(np.broadcast_to(x.data, pointers.data.shape).copy(), x.dtype)
        for x in operands[:2]
    )
    return type(builder).create_atomic_rmw(builder, op, pointers, value, mask, *operands[2:])


def _repair_helpers(patches: Patches) -> None:
    """Inductor's own builtins expect to be called by Triton's compiler."""
    helpers = {
        "constexpr_next_power_of_2": lambda n: triton.next_power_of_2(int(n)),
        "if_mask": lambda mask, value: None if getattr(mask, "value", mask) is None else value,
    }
    for name, helper in helpers.items():
        if hasattr(triton_helpers, name):
            patches.replace(triton_helpers, name, helper)


def _put_back(owner: Any, before: dict[str, Any]) -> None:
    for name in vars(owner).keys() - before.keys():
        delattr(owner, name)
    for name, value in before.items():
        if name not in vars(owner) or vars(owner)[name] is not value:
            setattr(owner, name, value)


class _ElementwiseLogic(ast.NodeTransformer):
    """In a kernel, `not`, `and` and `or` work on each element of a block."""

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            return ast.Call(ast.Name("_not", ast.Load()), [node.operand], [])
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands: list[ast.expr] = [ast.Lambda(nothing, value) for value in node.values]
        is_or = ast.Constant(isinstance(node.op, ast.Or))
        return ast.Call(ast.Name("_and_or", ast.Load()), [is_or, *operands], [])


def _and_or(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts the evaluation short."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value != 0)
        elif bool(value) == is_or:
            return value
    return functools.reduce(operator.or_ if is_or else operator.and_, tensors) if tensors else value


def _not(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _as_python(fn: Any) -> Callable[..., Any]:
    return _rewritten(fn.fn, fn.src)


@functools.lru_cache(maxsize=256)
def _rewritten(function: Any, source: str) -> Callable[..., Any]:
    tree = interpreter.ASTTransformer().visit(_ElementwiseLogic().visit(ast.parse(source)))
    ast.fix_missing_locations(tree)
    # A copy, since the rewritten code needs names that the function's module should not get.
    scope = {**vars(interpreter), **function.__globals__, "_not": _not, "_and_or": _and_or}
    defined: dict[str, Any] = {}
    exec(compile(tree, f"<triton {function.__name__}>", "exec"), scope, defined)
    return defined[function.__name__]
