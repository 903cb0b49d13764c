"""Finding a workload, and sending it and its parameters to another process."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import io
import marshal
import pickle
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ..common.errors import UsageError, suggest
from .case import Workload


@dataclass(frozen=True)
class WorkloadRef:
    """A workload in a form that travels to a rank."""

    name: str
    file: str | None
    module: str | None = None
    pickled: bytes | None = None
    """The function itself, if its name does not lead to it: a closure or a partial, say."""

    @classmethod
    def of(cls, workload: Workload | str) -> WorkloadRef:
        if isinstance(workload, str):
            return cls._parse(workload)
        if not callable(workload):
            raise UsageError(f"a workload is a function or 'FILE:NAME', not {workload!r}")
        function = getattr(workload, "func", workload)
        module = sys.modules.get(getattr(function, "__module__", ""))
        name = getattr(function, "__name__", type(function).__name__)
        file = getattr(module, "__file__", None)
        if module is None or file is None or module.__name__ == "__main__":
            return cls(name, None, pickled=pack(workload, f"workload {name}"))
        by_name = getattr(module, name, None) is workload
        pickled = None if by_name else pack(workload, f"workload {name}")
        return cls(name, str(Path(file).resolve()), module.__name__, pickled)

    @classmethod
    def _parse(cls, text: str) -> WorkloadRef:
        file, _, name = text.rpartition(":")
        if not file or not name:
            raise UsageError(f"expected a workload as FILE:NAME or MODULE:NAME, got {text!r}")
        if not Path(file).is_file():
            if module_file := _file_of_module(file):
                return cls(name, str(module_file.resolve()), file)
            siblings = (str(path) for path in Path(file).parent.glob("*.py"))
            raise UsageError(f"there is no file {file!r}{suggest(file, siblings)}")
        return cls(name, str(Path(file).resolve()))

    def import_module(self) -> ModuleType | None:
        return _import_file(Path(self.file), self.module) if self.file else None

    def load(self) -> Workload:
        module = self.import_module()
        if self.pickled is not None:
            return pickle.loads(self.pickled)
        workload = getattr(module, self.name, None)
        if not callable(workload):
            known = (
                name
                for name, value in vars(module).items()
                if inspect.isfunction(value) and not name.startswith("_")
            )
            raise UsageError(
                f"{self.file} has no workload {self.name!r}{suggest(self.name, known)}"
            )
        return workload


def _file_of_module(name: str) -> Path | None:
    """Found without importing any of its packages, which may import torch."""
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        return None
    top, *parts = name.split(".")
    spec = importlib.util.find_spec(top)
    for part in parts:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(f"{spec and spec.name}.{part}", folders)
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def pack(value: Any, what: str) -> bytes:
    if is_plain(value):
        return pickle.dumps(value)
    import cloudpickle

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, CodeType):  # cloudpickle would drop its file name.
                return marshal.loads, (marshal.dumps(part),)
            if isinstance(part, ModuleType) and type(part) is not ModuleType:  # torch's configs.
                return importlib.import_module, (part.__name__,)
            if path := _path_to_operator(part):
                return pkgutil.resolve_name, (path,)
            return super().reducer_override(part)

    try:
        Pickler(packed := io.BytesIO()).dump(value)
        return packed.getvalue()
    except Exception as error:
        raise UsageError(f"cannot send {what} to the ranks: {error}") from None


def _path_to_operator(value: Any) -> str | None:
    """torch's ops cannot be pickled, but a rank can look them up."""
    kind = type(value)
    if kind.__module__ == "torch._ops" and kind.__name__ in ("OpOverload", "OpOverloadPacket"):
        return f"torch:ops.{value}"
    if kind.__name__ == "CustomOpDef":
        module = sys.modules[value._init_fn.__module__]
        names = (name for name, held in vars(module).items() if held is value)
        if module.__name__ != "__main__" and (name := next(names, None)):
            return f"{module.__name__}:{name}"
    return None


def is_plain(value: Any) -> bool:
    """Whether `value` is made of Python's literals alone."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _import_file(file: Path, name: str | None) -> ModuleType:
    """Import `file` once, under the name by which other modules would import it."""
    if name is None:
        root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
        while (root / "__init__.py").is_file():
            root, parts = root.parent, [root.name, *parts]
        sys.path.insert(0, str(root))
        name = ".".join(parts)
    while (taken := sys.modules.get(name)) is not None:
        if getattr(taken, "__file__", None) and Path(taken.__file__ or "").resolve() == file:
            return taken
        name += "_"
    importlib.invalidate_caches()
    if _is_importable_as(name, file):
        return importlib.import_module(name)
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_importable_as(name: str, file: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file
