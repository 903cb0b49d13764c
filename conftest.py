pytest_plugins = ["pytester", "fusecheck.plugin"]
