"""One module per fix, each with `install(patches)`. The registry lists them."""
