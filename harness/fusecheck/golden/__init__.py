"""Golden files and inline expectations: their format, where they live, and updating them."""
