"""The pytest plugin. `hooks` is where pytest enters it."""
