"""Where code is generated and run. All but this module and `gpus` run in the ranks."""

DESCRIBED = ("h100",)
TARGETS = (*DESCRIBED, "cuda", "cpu")
