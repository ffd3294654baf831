"""Routers, experts, and the block that adds a shared expert."""

from typing import Any

import torch

import samebits as sb
from samebits.hf import weights
from samebits.hf.layers.base import Replacement, Setting, run, sigmoid, stock_class
from samebits.hf.layers.rows import ACTIVATIONS

_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


class Router(Replacement):
    """Its logits stay in FP32: in BF16, many tokens would have a tie for their last expert."""

    reads = frozenset({"weight", "bias", "hidden_dim", "num_experts", "top_k", "norm_topk_prob"})

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        rows, bias = hidden_states.reshape(-1, self.hidden_dim), self._parameters.get("bias")
        logits = run(sb.gemm, rows, self.weight, bias=bias, out_dtype=torch.float32)
        if _normalizes(self):
            best, ids = run(sb.top_k, logits, self.top_k)
            return logits, run(sb.softmax, best), ids
        shares, ids = run(sb.top_k, run(sb.softmax, logits), self.top_k)
        return logits, shares, ids

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        experts, width = module.weight.shape
        return [
            *sb.runtime.gemm_kernels((2, width), (experts, width), setting.dtype, out_dtype="float32"),
            *sb.runtime.row_kernels("top_k", experts, "float32", k=module.top_k),
            *sb.runtime.row_kernels("softmax", module.top_k if _normalizes(module) else experts, "float32"),
        ]


def _normalizes(router: Any) -> bool:
    """Whether the chosen experts' weights add up to 1. In the families without this option, they do."""
    return bool(getattr(router, "norm_topk_prob", True))


class Experts(Replacement):
    reads = weights.FP8_ATTRIBUTES | {
        *(matrix + end for matrix in ("gate_up_proj", "down_proj") for end in ("", "_bias", "_scale_inv")),
        *("act_fn", "num_experts", "hidden_dim", "hidden_size", "has_gate"),
    }

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        matrices = weights.operand(self, "gate_up_proj"), weights.operand(self, "down_proj")
        biases = {f"{name}_bias": self._parameters.get(f"{name}_proj_bias") for name in ("gate_up", "down")}
        activation = self.activation_of(self)
        return run(_experts, hidden_states, *matrices, top_k_index, top_k_weights, activation=activation, **biases)

    @staticmethod
    def activation_of(module: Any) -> str | sb.Activation:
        function = stock_class(module.act_fn)
        if (kind := ACTIVATIONS.get(function)) not in _GATED:
            raise ValueError(f"its activation is {function.__name__}; it must be SiLU or GELU")
        return _GATED[kind]

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        types = weights.types(setting.dtype, setting.format)
        return types.kernels + sb.runtime.moe_kernels(
            weights.operand(module, "gate_up_proj").shape,
            weights.operand(module, "down_proj").shape,
            types.x_dtype,
            w_dtype=types.w_dtype,
            x_format=types.x_format,
            w_format=setting.format,
            w_transposed=weights.is_transposed(module) and not setting.format,
            activation=cls.activation_of(module),
            out_dtype=setting.dtype,
        )


class ClampedExperts(Experts):
    """gpt-oss's."""

    reads = Experts.reads | {"alpha", "limit"}

    @staticmethod
    def activation_of(module: Any) -> str | sb.Activation:
        return sb.Activation("swiglu", slope=module.alpha, limit=module.limit, up_offset=1.0, interleaved=True)


def _experts(x: torch.Tensor, gate_up: torch.Tensor | sb.Quantized, *rest: Any, **options: Any) -> Any:
    return sb.moe(weights.partner(x, gate_up), gate_up, *rest, out_dtype=x.dtype, **options)


class SharedExpertBlock(Replacement):
    reads = frozenset({"gate", "experts", "shared_expert", "shared_expert_gate"})

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        rows = hidden_states.flatten(0, -2)
        _, shares, ids = self.gate(rows)
        gate = sigmoid(self.shared_expert_gate(rows))
        return torch.addcmul(self.experts(rows, ids, shares), gate, self.shared_expert(rows)).view_as(hidden_states)
