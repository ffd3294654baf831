"""Importing this defines `torch.ops.samebits`. A compiled function that calls an operator imports it by itself."""

from samebits.torch_ops import library

__all__ = ["library"]
