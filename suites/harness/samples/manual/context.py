"""What the manual's fragments of Python take for granted."""

import pytest
import torch
from model import layer as norm_quant

import fusecheck
from fixtures.models.llama import decoder_stack as model

__all__ = ["fn", "fusecheck", "model", "norm_quant", "pytest", "scheduler", "torch"]

fn = torch.nn.RMSNorm(64)
scheduler = "fixed"
