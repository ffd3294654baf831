"""The Gated DeltaNet layers of Qwen3-Next and Qwen3.5."""

from collections.abc import Mapping
from typing import Any

import torch

import samebits as sb
from samebits.hf import caches
from samebits.hf.arguments import take_cache
from samebits.hf.layers.base import Replacement, Setting, dtype_name, run
from samebits.hf.layers.rows import check_silu
from samebits.hf.support import refusal

Tensors = tuple[torch.Tensor, ...]


class GatedDeltaNet(Replacement):
    """Qwen3.5's. `samebits_sequences` has the offsets and slots that step over padding, in place of the stock mask."""

    reads = frozenset(
        {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "conv1d", "norm", "out_proj", "A_log", "dt_bias"}
        | {"num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim", "key_dim", "value_dim", "conv_kernel_size"}
        | {"activation", "layer_idx"}
    )

    def forward(
        self,
        hidden_states: torch.Tensor,
        cache: Any = None,
        attention_mask: torch.Tensor | None = None,
        samebits_sequences: Mapping[str, torch.Tensor] | None = None,
        samebits_chunked: bool = False,
        **arguments: Any,
    ) -> Any:
        cache = take_cache(cache, arguments)
        if attention_mask is not None and not samebits_sequences:
            raise refusal("a mask that is given to a linear-attention layer alone; give the model a 2-D one")
        sequences = samebits_sequences or {}
        # A prompt of one token is chunked too, as it would be beside a longer one.
        decoding = hidden_states.shape[1] == 1 and cache is not None and cache.has_previous_state(self.layer_idx)
        rule = sb.gdn_prefill if samebits_chunked and not decoding else sb.gdn_decode
        recent, state = self.states(hidden_states, cache)
        if cache is not None and "samebits_keys" not in arguments:  # `Decoder` counts for itself, and spares a launch
            caches.count_tokens(cache.layers[self.layer_idx], hidden_states.shape[1])

        mixed, z, b, a = self.project(hidden_states.flatten(0, 1) if sequences else hidden_states)
        taps, bias = self.conv1d.weight[:, 0], self.conv1d.bias
        mixed = run(sb.causal_conv1d, mixed, taps, recent, bias=bias, activation="silu", **sequences)
        qk, v = mixed.split([2 * self.key_dim, self.value_dim], -1)
        q, k = qk.unflatten(-1, (2, -1, self.head_k_dim)).unbind(-3)
        v = v.unflatten(-1, (-1, self.head_v_dim))
        out = run(rule, q, k, v, a, b, state, a_log=self.A_log, dt_bias=self.dt_bias, **sequences)
        return self.out_proj(self.norm(out.view_as(z), z).view(*hidden_states.shape[:2], self.value_dim))

    def project(self, x: torch.Tensor) -> Tensors:
        """q, k and v side by side; the output's gate, by head; and the raw step size and decay."""
        z = self.in_proj_z(x).unflatten(-1, (-1, self.head_v_dim))
        return self.in_proj_qkv(x), z, self.in_proj_b(x), self.in_proj_a(x)

    def states(self, x: torch.Tensor, cache: Any) -> Tensors:
        """The convolution's and the delta rule's, to update in place."""
        layer = None if cache is None else cache.layers[self.layer_idx]
        if layer is None or not layer.is_recurrent_states_initialized[0]:
            recent = x.new_zeros(len(x), self.conv_dim, self.conv_kernel_size)
            state = x.new_zeros(len(x), self.num_v_heads, self.head_v_dim, self.head_k_dim, dtype=torch.float32)
            if layer is None:
                return recent, state
            layer.lazy_initialization(conv_states=recent, recurrent_states=state.mT)
        return caches.recurrent_states(layer)

    @classmethod
    def kernels(cls, module: Any, setting: Setting) -> list[sb.runtime.Kernel]:
        check_silu(module)
        shapes = (1, 2, module.num_k_heads, module.head_k_dim), (1, 2, module.num_v_heads, module.head_v_dim)
        width, taps = module.conv_kernel_size, dtype_name(module.conv1d.weight.dtype)
        return [
            *sb.runtime.causal_conv1d_kernels(
                module.conv_dim, width, setting.dtype, weight_dtype=taps, activation="silu", history=width
            ),
            *sb.runtime.gdn_decode_kernels(*shapes, setting.dtype, "float32"),
            *(sb.runtime.gdn_prefill_kernels(*shapes, setting.dtype, "float32") if setting.chunked else ()),
        ]


class FusedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose two projections are ordered by key head."""

    reads = GatedDeltaNet.reads | {"in_proj_qkvz", "in_proj_ba"}

    def project(self, x: torch.Tensor) -> Tensors:
        heads, width = self.num_k_heads, self.value_dim // self.num_k_heads
        q, k, v, z = self.in_proj_qkvz(x).unflatten(-1, (heads, -1)).split([self.head_k_dim] * 2 + [width] * 2, -1)
        mixed = x.new_empty(*x.shape[:-1], self.conv_dim)
        for start, part in zip((0, self.key_dim, 2 * self.key_dim), (q, k, v), strict=True):
            mixed.narrow(-1, start, heads * part.shape[-1]).view_as(part).copy_(part)
        b, a = self.in_proj_ba(x).unflatten(-1, (heads, 2, -1)).movedim(-2, 0).flatten(-2)
        return mixed, z.unflatten(-1, (-1, self.head_v_dim)), b, a
