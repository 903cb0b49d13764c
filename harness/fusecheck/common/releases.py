"""Naming torch's releases, and which of them are supported."""

import warnings

Release = tuple[int, int]
OLDEST, NEWEST = (2, 8), (2, 16)


def release_name(version: str) -> str:
    """`2.11.0+cu130` -> `2.11`."""
    return ".".join(version.split(".")[:2])


def release_of(version: str) -> Release:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def running() -> Release:
    import torch

    return release_of(torch.__version__)


def warn_if_unsupported(version: str) -> None:
    if not OLDEST <= release_of(version) <= NEWEST:
        oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
        message = f"fusecheck supports torch {oldest} to {newest}; trying {version} anyway"
        warnings.warn(message, stacklevel=2)
