"""Starting, reusing, watching and ending rank processes, and leasing GPUs for them."""
