"""The releases that are tested, and where their environments live. Needs only Python."""

import os
from pathlib import Path

RELEASES = ("2.8", "2.9", "2.11", "2.14", "2.16")
DEFAULT = "2.11"
# Each pins a torch release or a tokenizer of its own, so each gets an environment of its own.
PACKAGES = {
    "vllm-0.11": ("vllm==0.11.2",),
    "vllm-0.26": ("vllm==0.26.0",),
    "vllm-0.35": ("vllm==0.35.0",),
    "torchtitan-0.2": (
        *("torchtitan==0.2.2", "torch==2.11.*", "torchao==0.17.0"),
        *("tokenizers==0.22.*", "datasets<5"),  # It does not start with later ones.
    ),
    "torchtitan-0.3": ("torchtitan==0.3.0", "torch==2.14.*", "tokenizers==0.22.*"),
    # Libraries that train, beside the torch release in the name.
    "frameworks-2.11": (
        *("torch==2.11.*", "transformers==5.27.*", "accelerate", "timm", "lightning"),
        *("megatron-core", "diffusers", "wandb", "mlflow-skinny"),
    ),
}

CHECKOUT = Path(__file__).resolve().parents[1]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusecheck"
ENVIRONMENTS = Path(os.environ.get("FUSECHECK_ENVS") or _CACHE / "envs").absolute()
