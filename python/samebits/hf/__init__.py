"""Runs a Hugging Face model's linear layers and attention on samebits. See docs/models.md."""

from samebits.hf.kernels import model_kernels
from samebits.hf.patching import patch, unpatch

__all__ = ["model_kernels", "patch", "unpatch"]
