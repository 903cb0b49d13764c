"""The part of a benchmark that runs on the GPU."""
