"""Recording the plans of an unmodified program, and of every Python process that it starts."""
