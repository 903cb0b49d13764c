"""The paths whose writes are let through: the user's choice, and download and compile caches."""

import getpass
import os
import re
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

_NOT_FILES = "/proc", "/sys"
_HUB_ENTRIES = "models--", "datasets--", "spaces--", ".locks/", "CACHEDIR.TAG/"
_CACHE_NAME = re.compile(
    r"cache|hub$|triton|inductor|extensions"
    r"|^(xet|assets|modules|downloads|kernels|shims|modelscope|pip|uv|clip|whisper|flashinfer|.nv)$",
    re.IGNORECASE,
)
_PACKAGE = Path(__file__).resolve().parents[1]


class Allowed:
    def __init__(self, paths: Iterable[Path], hub: Path) -> None:
        """`hub` may hold other things too, so only the Hub's own entries in it are let through."""
        self.roots = sorted({os.path.realpath(str(x)).rstrip("/") for x in (*paths, *_NOT_FILES)})
        entries = (f"{hub.resolve()}/{start}" for start in _HUB_ENTRIES)
        self._prefixes = (*(f"{root}/" for root in self.roots), *entries)
        installed = sys.prefix, sys.base_prefix, site.getusersitepackages(), _PACKAGE
        self._installed = tuple(f"{os.path.realpath(folder)}/" for folder in installed)

    def __contains__(self, path: str) -> bool:
        path += "/"
        is_bytecode = "/__pycache__/" in path and path.startswith(self._installed)
        return is_bytecode or path.startswith(self._prefixes)

    def lies_below(self, folder: str) -> bool:
        """Whether a path that is let through needs `folder` to exist."""
        return any(root.startswith(f"{folder}/") for root in self.roots)


def caches(variables: Mapping[str, str]) -> list[Path]:
    """A variable may name a folder with more in it, such as the project's or a scratch disk."""
    shared = Path.cwd(), Path.home().resolve(), Path(tempfile.gettempdir()).resolve()
    found = (path for path in _cache_folders(variables) if _is_only_a_cache(path))
    return [x for x in map(Path.resolve, found) if not any(y.is_relative_to(x) for y in shared)]


def hub_cache(variables: Mapping[str, str]) -> Path:
    names = "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"
    return _named(variables, _hub_home(variables) / "hub", *names)


def _is_only_a_cache(folder: Path) -> bool:
    return bool(_CACHE_NAME.search(folder.name)) or not any(folder.glob("*"))


def _named(variables: Mapping[str, str], default: Path, *names: str) -> Path:
    given = next(filter(None, map(variables.get, names)), None)
    return Path(given).expanduser() if given else default


def _hub_home(variables: Mapping[str, str]) -> Path:
    cache = _named(variables, Path.home() / ".cache", "XDG_CACHE_HOME")
    return _named(variables, cache / "huggingface", "HF_HOME")


def _cache_folders(variables: Mapping[str, str]) -> Iterator[Path]:
    """Each is named exactly, since programs also keep checkpoints in `~/.cache` and `HF_HOME`."""
    home, temporary, folder = Path.home(), Path(tempfile.gettempdir()), partial(_named, variables)
    cache, hub = folder(home / ".cache", "XDG_CACHE_HOME"), _hub_home(variables)
    yield hub_cache(variables)
    for part in ("xet", "assets", "modules"):
        yield folder(hub / part, f"HF_{part.upper()}_CACHE")
    # The rest of this cache holds the results of `map`, which may be a model's.
    yield folder(hub / "datasets", "HF_DATASETS_CACHE") / "downloads"
    yield folder(temporary / "data-gym-cache", "TIKTOKEN_CACHE_DIR", "DATA_GYM_CACHE_DIR")
    yield folder(cache / "modelscope", "MODELSCOPE_CACHE")
    yield folder(cache / "kagglehub", "KAGGLEHUB_CACHE")
    yield folder(cache / "pip", "PIP_CACHE_DIR")
    yield folder(cache / "uv", "UV_CACHE_DIR")
    yield from (cache / name for name in ("clip", "whisper", "flashinfer", "fusecheck/shims"))
    yield from (folder(cache / "torch", "TORCH_HOME") / part for part in ("hub", "kernels"))
    yield folder(cache / "torch_extensions", "TORCH_EXTENSIONS_DIR")
    yield folder(folder(home, "TRITON_HOME") / ".triton", "TRITON_CACHE_DIR")
    yield folder(home / ".nv", "CUDA_CACHE_PATH")
    user = f"uid_{os.getuid()}"
    with suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    yield temporary / f"torchinductor_{user}"
    for name in ("TORCHINDUCTOR_CACHE_DIR", "PYTHONPYCACHEPREFIX"):
        if variables.get(name):
            yield Path(variables[name])
