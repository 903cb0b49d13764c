"""What the manual's fragments of Python take for granted."""

import pytest
import torch
from model import layer as norm_quant

import fusecheck

__all__ = ["fn", "fusecheck", "model", "norm_quant", "pytest", "scheduler", "torch"]

fn = model = torch.nn.RMSNorm(64)
scheduler = "fixed"
