import os

# A fix that fails and falls back to stock is an error here.
os.environ.setdefault("FUSECHECK_STRICT", "1")

pytest_plugins = ["pytester", "fusecheck.plugin"]
