"""The layers of every model family, written once over packed tokens. See docs/nn.md.

A part holds a layer's settings and the names of its weights, and no tensor. Whoever runs it supplies `Weights` and a
`Batch`, so that a patched transformers model and a bare checkpoint compute the same bits.
"""

from samebits.nn.attention import Attention
from samebits.nn.batch import Batch, Cache
from samebits.nn.decoder import Branch, Decoder, Embedding, Layer
from samebits.nn.families import describe, register_family
from samebits.nn.gdn import GatedDeltaNet
from samebits.nn.mlp import Experts, Mlp, Moe, Router
from samebits.nn.model import Model
from samebits.nn.parts import Linear, Norm, Part
from samebits.nn.settings import rotary_of, window_of
from samebits.nn.weights import Matrix, Tensors, Weights

__all__ = [
    "Attention",
    "Batch",
    "Branch",
    "Cache",
    "Decoder",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "Layer",
    "Linear",
    "Matrix",
    "Mlp",
    "Model",
    "Moe",
    "Norm",
    "Part",
    "Router",
    "Tensors",
    "Weights",
    "describe",
    "register_family",
    "rotary_of",
    "window_of",
]
