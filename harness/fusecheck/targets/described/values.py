"""What a program gets when it reads a value from a described GPU.

A small tensor that comes from the host or from a factory keeps its true values in a host copy, and
eager ops on such tensors are computed there. Any other value is invented, and its line is listed.
"""

import ctypes
import linecache
import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...capture.frames import users_frame
from ...common.errors import FusecheckError

aten = torch.ops.aten
_HOST = torch.device("cpu")
# Positions, masks and lengths decide shapes. Floats that matter are scalars, such as a loss scale.
_MAX_INTEGERS, _MAX_FLOATS = 1 << 20, 64
_MAX_READS, _MAX_ONES = 2000, 1 << 20
_ATTRIBUTE = "fusecheck_contents"
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)
_SHAPE_ONLY = (
    *(aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
)
_KEEP_TRUTH = (aten.all, aten.any, aten.cat, aten.stack, aten._to_copy, aten.allclose)


@dataclass
class _Contents:
    """What is known of one storage: a host copy, or one boolean that all elements share."""

    copy: torch.UntypedStorage | None = None
    uniform: bool | None = None
    invented: bool = True


class Values:
    def __init__(self, on_invention: Callable[[str], None] = lambda line: None) -> None:
        self.reads: Counter[str] = Counter()
        self._on_invention = on_invention
        self.on_read: Callable[[torch.Tensor, bool], None] = lambda tensor, is_scalar: None
        """Told of a read that no op shows."""
        self.on_other_thread: Callable[[], None] = lambda: None

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host tensor with the values of `tensor`, not to be written to."""
        if not isinstance(tensor, FakeTensor):
            return tensor
        if _contents(tensor).invented and tensor.numel():
            self.note_invention()
        return _on_host(tensor)

    def copy_to_host(self, host: torch.Tensor, source: torch.Tensor, is_new: bool) -> torch.Tensor:
        """A large invented tensor arrives as zeros, which take no memory and, saved, no disk."""
        values = self.read(source)
        is_bulk = isinstance(source, FakeTensor) and source.nbytes > _MAX_ONES
        if not is_bulk or _has_copy(source) or source.dtype == torch.bool:
            return host.copy_(values)
        return _release_pages(host) if is_new else host.zero_()

    def note_invention(self) -> None:
        frame = users_frame()
        file, number = (frame.f_code.co_filename, frame.f_lineno) if frame else ("unknown", 0)
        line = f"{file}:{number}: {linecache.getline(file, number).strip()}"
        self.reads[line] += 1
        if self.reads[line] == 1:
            self._on_invention(line)
        elif self.reads[line] > _MAX_READS:
            raise FusecheckError(
                f"{line}\nhas read {_MAX_READS} invented values, and may be waiting for one that "
                "never comes. Bound the loop, or stop the program early with --steps."
            )


def follow(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Keep the host copies in step with an op that has just run on fake tensors."""
    written, read = _written_and_read(func, args, kwargs)
    if not written and (func.is_view or func.namespace == "prim"):
        return
    made = [x for x in _fakes(result) if not any(_same_memory(x, y) for y in (*written, *read))]
    computable = (
        func.namespace == "aten"
        and "empty" not in func.name()
        and torch.Tag.nondeterministic_seeded not in func.tags
    )
    if computable and all(map(_is_small, (*written, *made))) and all(map(_has_copy, read)):
        try:
            _compute(func, args, kwargs, result, written, read)
            return
        except (RuntimeError, IndexError):  # The host lacks the kernel, or rejects a guess.
            pass
    forget(written)
    if computable and len(made) == 1 and made[0].dtype == torch.bool:
        _guess_truth(func, args, kwargs, made[0])


def forget(tensors: Any) -> None:
    for tensor in _fakes(tensors):
        _set(tensor, _Contents())


def keep(tensor: torch.Tensor, host: torch.Tensor, invented: bool) -> None:
    """Give all of `tensor`'s storage the values of `host`."""
    if _is_small(tensor):
        _set(tensor, _Contents(_blank(tensor), invented=invented))
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
        _on_host(tensor)[once].copy_(host[once])


def guess(tensor: torch.Tensor, part: torch.Tensor | None) -> None:
    """Fill `tensor` with copies of the host's `part`, as an invention."""
    if part is None or not (_has_copy(tensor) or _is_whole(tensor)) or not _is_small(tensor):
        forget(tensor)
    elif _has_copy(tensor):
        _contents(tensor).invented = True
        _on_host(tensor).copy_(tiled(part, tensor.shape))
    else:
        keep(tensor, tiled(part, tensor.shape), invented=True)


def tiled(part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    times = -(-shape.numel() // part.numel())
    return part.flatten().repeat(times)[: shape.numel()].view(shape)


def known(tensor: torch.Tensor) -> torch.Tensor | None:
    """The host copy, true or guessed, if there is one."""
    return _on_host(tensor) if _has_copy(tensor) else None


def is_invented(tensor: torch.Tensor) -> bool:
    return _contents(tensor).invented


def _compute(
    func: Any, args: Any, kwargs: Any, result: Any, written: list[Any], read: list[Any]
) -> None:
    invented = any(map(is_invented, read))
    for tensor in written:
        if not _has_copy(tensor):
            _set(tensor, _Contents(_blank(tensor), invented=False))
        _contents(tensor).invented = invented or (is_invented(tensor) and not _is_whole(tensor))
    args, kwargs = for_host((args, kwargs), _on_host)
    computed = func(*args, **kwargs)
    for fake, host in zip(tree_leaves(result), tree_leaves(computed), strict=False):
        if isinstance(fake, FakeTensor) and not _has_copy(fake):
            keep(fake, host, invented)


def _guess_truth(func: Any, args: Any, kwargs: Any, result: torch.Tensor) -> None:
    """Answer tests as the invented values would: `isfinite` is true, and `isnan` false."""
    if torch.Tag.pointwise not in func.tags and func.overloadpacket not in _KEEP_TRUTH:
        return
    args, kwargs = tree_map_only(torch.Tensor, _first_element, (args, kwargs))
    args, kwargs = for_host((args, kwargs), _on_host)
    try:
        answers = func(*args, **kwargs)
    except RuntimeError:
        return
    if answers.numel():
        _set(result, _Contents(uniform=bool(answers.flatten()[0])))


def _first_element(tensor: torch.Tensor) -> torch.Tensor:
    host = _on_host(tensor) if isinstance(tensor, FakeTensor) else tensor
    return host[(slice(0, 1),) * host.dim()]


def for_host(arguments: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    arguments = tree_map_only(torch.device, lambda _: _HOST, arguments)
    return tree_map_only(FakeTensor, convert, arguments)


def _written_and_read(func: Any, args: Any, kwargs: Any) -> tuple[list[Any], list[Any]]:
    written, read = [], []
    for position, declared in enumerate(func._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(declared.name)
        if not isinstance(value, FakeTensor | list | tuple):
            continue
        tensors = _fakes(value)
        if declared.alias_info and declared.alias_info.is_write:
            written += tensors
            if declared.is_out or func.overloadpacket in _OVERWRITES:
                tensors = [tensor for tensor in tensors if not _is_whole(tensor)]
        read += [] if func.overloadpacket in _SHAPE_ONLY else tensors
    return written, read


def _fakes(value: Any) -> list[torch.Tensor]:
    def walk(part: Any) -> Iterator[torch.Tensor]:
        if isinstance(part, FakeTensor) and part.layout == torch.strided:
            yield part
        elif isinstance(part, list | tuple):
            for item in part:
                yield from walk(item)

    return list(walk(value))


def _contents(tensor: torch.Tensor) -> _Contents:
    storage = tensor.untyped_storage()
    contents = getattr(storage, _ATTRIBUTE, None)
    if contents is None or (contents.copy is not None and len(contents.copy) != storage.nbytes()):
        return _Contents()
    return contents


def _set(tensor: torch.Tensor, contents: _Contents) -> None:
    setattr(tensor.untyped_storage(), _ATTRIBUTE, contents)


def _has_copy(tensor: torch.Tensor) -> bool:
    return _contents(tensor).copy is not None


def _release_pages(host: torch.Tensor) -> torch.Tensor:
    """Zero a new host tensor. Whole pages are given back to the kernel, and then read as zeros."""
    start, size = host.data_ptr(), host.untyped_storage().nbytes()
    head, tail = -start % mmap.PAGESIZE, (start + size) % mmap.PAGESIZE
    pages = ctypes.c_void_p(start + head), ctypes.c_size_t(size - head - tail)
    if size <= _MAX_ONES or ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED):
        return host.zero_()
    ctypes.memset(start, 0, head)
    ctypes.memset(start + size - tail, 0, tail)
    return host


def _blank(tensor: torch.Tensor) -> torch.UntypedStorage:
    size = tensor.untyped_storage().nbytes()
    return torch.zeros(size, dtype=torch.uint8, device=_HOST).untyped_storage()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    contents = _contents(tensor)
    if contents.copy is not None:
        host = torch.empty(0, dtype=tensor.dtype, device=_HOST)
        return host.set_(contents.copy, tensor.storage_offset(), tensor.shape, tensor.stride())
    value = tensor.dtype != torch.bool if contents.uniform is None else contents.uniform
    return torch.full((), value, dtype=tensor.dtype, device=_HOST).expand(tensor.shape)


def _is_small(tensor: torch.Tensor) -> bool:
    is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    limit = _MAX_FLOATS if is_float else _MAX_INTEGERS
    return tensor.untyped_storage().nbytes() <= limit * tensor.dtype.itemsize


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.dtype.itemsize == tensor.untyped_storage().nbytes()


def _same_memory(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.untyped_storage() is right.untyped_storage()
