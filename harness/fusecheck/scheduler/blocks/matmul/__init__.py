"""Block kernels around matmuls of few tokens. docs/blocks.md explains them."""
