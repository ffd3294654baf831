"""`nn.Linear`, and transformers' FP8 form of it."""

from typing import Any

import torch

import samebits as sb
from samebits.hf import weights
from samebits.hf.layers.base import Replacement, Setting, run


class Linear(Replacement):
    reads = weights.FP8_ATTRIBUTES | {"weight", "weight_scale_inv", "bias"}

    def forward(self, input: torch.Tensor) -> Any:
        rows = input.reshape(-1, input.shape[-1])
        out = run(_product, rows, weights.operand(self, "weight"), self.bias)
        return out.view(*input.shape[:-1], out.shape[-1])

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        types = weights.types(setting.dtype, setting.format)
        n, k = module.out_features, module.in_features
        return types.kernels + sb.runtime.gemm_kernels(
            (2, k),  # a single row counts as aligned whatever its length
            (n, k),
            types.x_dtype,
            b_dtype=types.w_dtype,
            a_format=types.x_format,
            b_format=setting.format,
            out_dtype=setting.dtype,
        )


def _product(x: torch.Tensor, weight: torch.Tensor | sb.Quantized, bias: torch.Tensor | None) -> Any:
    return sb.gemm(weights.partner(x, weight), weight, bias=bias, out_dtype=x.dtype)
