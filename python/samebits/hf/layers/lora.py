"""The parts of PEFT's LoRA layer. Its own pass stays, since it only scales and adds elementwise."""

from typing import Any

import torch

import samebits as sb
from samebits.hf.layers.base import Replacement, Setting, dtype_name, run
from samebits.hf.support import refusal


class Factor(Replacement):
    """`lora_A` or `lora_B`. PEFT keeps them in FP32 by default; as under autocast, they then multiply in BF16."""

    reads = frozenset({"weight", "bias"})

    def forward(self, input: torch.Tensor) -> Any:
        dtype = _operand_type(self.weight)
        rows = input.reshape(-1, input.shape[-1]).to(dtype)
        out = run(sb.gemm, rows, self.weight.to(dtype), bias=self.bias, out_dtype=self.weight.dtype)
        return out.view(*input.shape[:-1], out.shape[-1])

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        weight = module.weight
        if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"its weights are {weight.dtype}; they must be BF16, FP16 or FP32")
        operands, result = dtype_name(_operand_type(weight)), dtype_name(weight.dtype)
        return sb.runtime.gemm_kernels((2, weight.shape[1]), weight.shape, operands, out_dtype=result)


def _operand_type(weight: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if weight.dtype == torch.float32 else weight.dtype


class Dropout(Replacement):
    """Its draws would follow the batch."""

    reads = frozenset({"p", "inplace"})

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training and self.p:
            raise refusal("dropout; call model.eval()")
        return input
