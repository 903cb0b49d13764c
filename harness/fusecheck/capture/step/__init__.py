"""Recording all that a rank asks of its GPU, and finding a steady step in it."""
