"""`nox -s install` installs the package for real. This catches its likeliest failure at once."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[3]


def test_every_file_of_the_package_is_shipped():
    package = ROOT / "harness" / "fusecheck"
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["**/*.py", "**/*.pyc", *setuptools["package-data"]["fusecheck"]]
    shipped = {path for pattern in patterns for path in package.glob(pattern)}
    assert {path for path in package.rglob("[!.]*") if path.is_file()} - shipped == set()
