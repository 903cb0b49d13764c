"""Reading Inductor's output code. It is parsed, never executed, and torch is not needed."""
