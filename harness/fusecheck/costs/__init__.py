"""A kernel's work, a GPU's rates, and the time that follows. Plans and the scheduler share it."""
