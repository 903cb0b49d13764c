"""Where code is generated and run. This module and `gpus` import no torch; the rest run in ranks."""

DESCRIBED = ("h100",)
TARGETS = (*DESCRIBED, "cuda", "cpu")
