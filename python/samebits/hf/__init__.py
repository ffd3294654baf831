"""Hugging Face models whose log-probabilities are the same alone, in a batch, decoded or scored. See docs/models.md."""

from samebits.hf.generation import Generation, generate
from samebits.hf.loading import load
from samebits.hf.patching import model_kernels, patch, unpatch
from samebits.hf.provenance import header
from samebits.hf.scoring import logprobs, score
from samebits.hf.support import PartialPatchWarning
from samebits.hf.verification import verify
from samebits.nn import register_family

__all__ = [
    "Generation", "PartialPatchWarning", "generate", "header", "load", "logprobs", "model_kernels", "patch",
    "register_family", "score", "unpatch", "verify",
]  # fmt: skip
