"""The parts of PEFT's LoRA layer. Its own pass stays, since it only scales and adds elementwise."""

from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.hf.replacement import Replacement
from samebits.hf.support import refusal
from samebits.nn.gradients import run

LAYER = "peft.tuners.lora.layer.Linear"


class Factor(Replacement):
    """`lora_A` or `lora_B`."""

    def forward(self, input: torch.Tensor) -> Any:
        return multiply(input, self.weight, self.bias)


def multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    """PEFT keeps its factors in FP32 by default. As under autocast, they then multiply in BF16."""
    dtype = torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    return run(sb.gemm, rows, weight.to(dtype), bias=bias, out_dtype=weight.dtype).view(*x.shape[:-1], len(weight))


class Dropout(Replacement):
    """Its draws would follow the batch."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training and self.p:
            raise refusal("dropout; call model.eval()")
        return input


# What the layer's dictionaries may hold, with an entry for each adapter. None keeps the stock pass.
PARTS: dict[type[nn.Module], type[Replacement] | None] = {
    nn.Linear: Factor,
    nn.Dropout: Dropout,
    **dict.fromkeys((nn.ModuleDict, nn.ParameterDict, nn.Identity)),
}
