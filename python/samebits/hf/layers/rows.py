"""Norms and activations."""

from typing import Any, ClassVar

import torch
from torch import nn
from transformers import activations

import samebits as sb
from samebits.hf.layers.base import Replacement, Setting, dtype_name, run, stock_class

ACTIVATIONS: dict[type[nn.Module], str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


class Activation(Replacement):
    reads = frozenset({"act", "inplace"})

    def forward(self, input: torch.Tensor) -> Any:
        return run(sb.activation, input, ACTIVATIONS[self.stock])


class Mlp(Replacement):
    """Its stock pass stays. It alone knows the width of its activation's rows."""

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        kind = ACTIVATIONS.get(stock_class(module.act_fn))
        width = module.intermediate_size
        return sb.runtime.row_kernels("activation", width, setting.dtype, activation=kind) if kind else []


class Norm(Replacement):
    reads = frozenset({"weight", "variance_epsilon"})
    gated: ClassVar[bool] = False

    def forward(self, hidden_states: torch.Tensor) -> Any:
        return run(sb.rms_norm, hidden_states, self.weight, eps=self.variance_epsilon)

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        weight, gate = dtype_name(module.weight.dtype), setting.dtype if cls.gated else None
        return sb.runtime.row_kernels(
            "rms_norm", len(module.weight), setting.dtype, weight_dtype=weight, gate_dtype=gate
        )


class ZeroCentredNorm(Norm):
    reads = frozenset({"weight", "eps"})

    def forward(self, x: torch.Tensor) -> Any:
        return run(sb.rms_norm, x, self.weight, eps=self.eps, weight_offset=1.0)


class GatedNorm(Norm):
    reads = Norm.reads | {"activation"}
    gated = True

    def forward(self, hidden_states: torch.Tensor, gate: torch.Tensor | None = None) -> Any:
        return run(sb.rms_norm, hidden_states, self.weight, eps=self.variance_epsilon, gate=gate)

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        check_silu(module)
        return super().kernels(module, setting)


def check_silu(module: Any) -> None:
    if module.activation not in ("silu", "swish"):
        raise ValueError(f"its activation is {module.activation!r}; it must be 'silu'")
