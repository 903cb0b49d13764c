"""Plans, and changes between them, as people read them."""
