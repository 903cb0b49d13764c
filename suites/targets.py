def is_described(fusion):
    """Whether the target runs nothing, so that results can come only from the interpreter."""
    return fusion.target not in ("cuda", "cpu")
