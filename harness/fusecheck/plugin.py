"""The name under which pytest loads the plugin, as in `-p no:fusecheck.plugin`."""

from .pytest_plugin.hooks import (
    fusion,
    pytest_addoption,
    pytest_configure,
    pytest_load_initial_conftests,
)

__all__ = ["fusion", "pytest_addoption", "pytest_configure", "pytest_load_initial_conftests"]
