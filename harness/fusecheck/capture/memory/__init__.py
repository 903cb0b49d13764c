"""A GPU's memory, followed tensor by tensor through a model of torch's caching allocator."""
