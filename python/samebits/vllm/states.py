"""Gated DeltaNet's states in vLLM's pages. A page holds one sequence's state after some token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.mamba import abstract, mamba_utils
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from samebits import nn
from samebits.vllm.caches import Backend, Step


class RecurrentBackend(Backend):
    is_ssm = staticmethod(lambda: True)


def shapes(config: Any) -> Any:
    text, ranks = config.model_config.hf_text_config, config.parallel_config.tensor_parallel_size
    heads = text.linear_num_key_heads, text.linear_num_value_heads
    dims = text.linear_key_head_dim, text.linear_value_head_dim
    calculator = mamba_utils.MambaStateShapeCalculator
    return calculator.gated_delta_net_state_shape(ranks, *heads, *dims, text.linear_conv_kernel_dim)


def types(config: Any) -> tuple[torch.dtype, torch.dtype]:
    return config.model_config.dtype, torch.float32


def copy_functions() -> tuple[Any, Any]:
    """Our convolution keeps a page for each draft, as the delta rule does. vLLM's own keeps one longer history."""
    return mamba_utils.get_temporal_copy_spec, mamba_utils.get_temporal_copy_spec


class RecurrentStates(torch.nn.Module, abstract.MambaBase):
    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self.prefix, self._config = prefix, config
        config.compilation_config.static_forward_context[prefix] = self

    def get_state_shape(self) -> Any:
        return shapes(self._config)

    def get_state_dtype(self) -> Any:
        return types(self._config)

    def get_attn_backend(self) -> Any:
        return RecurrentBackend

    def pool_on_meta(self) -> list[torch.Tensor]:
        kinds = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        return [torch.empty(2, *shape, dtype=dtype, device="meta") for shape, dtype in kinds]

    def tensors(self, pools: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """Page 0 belongs to no request, and vLLM's padding names it. So page p is slot p - 1."""
        history, state = (pool[1:] for pool in pools)
        return history if mamba_utils.is_conv_state_dim_first() else history.mT, state

    def batch(self, metadata: Any, step: Step) -> nn.Batch:
        """A sequence's pages start at that of its last token. vLLM has copied the state there if that page is new."""
        offsets, lengths, pages = metadata.query_start_loc, metadata.seq_lens, metadata.block_table_tensor
        cache, count = self._config.cache_config, 1 + (step.drafts.most if step.drafts else 0)
        if cache.enable_prefix_caching:
            columns = ((lengths - 1) // cache.mamba_block_size).clamp_(min=0)[:, None]
            pages = pages.gather(1, columns + torch.arange(count, device=pages.device))
        slots, has_state = pages[:, :count] - 1, lengths > offsets.diff()
        if step.drafts is None:
            return nn.Batch(step.positions, offsets, state_slots=slots[:, 0], has_state=has_state)
        return _Verifying.of(step, offsets, slots, has_state)


class Drafts:
    """What a step must know of each sequence under speculative decoding, at addresses that a CUDA graph can hold."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self.most = config.speculative_config.num_speculative_tokens
        self.accepted, self.logits = torch.ones(
            2, config.scheduler_config.max_num_seqs, dtype=torch.int64, device=device
        )

    def prepare(self, input_batch: Any, accepted_by_request: torch.Tensor) -> None:
        self.accepted[: input_batch.num_reqs] = accepted_by_request[input_batch.idx_mapping]
        self.logits[: input_batch.num_reqs] = input_batch.cu_num_logits.diff()[: input_batch.num_reqs]


@dataclass(kw_only=True)
class _Verifying(nn.Batch):
    """A sequence with drafts leaves the state after each token in a page of its own, and the next step goes on from
    that of the last accepted one. A prompt updates its first page. Each kind has a launch, and is padding in the other.
    """

    starts: torch.Tensor
    snapshots: torch.Tensor
    is_prompt_token: torch.Tensor

    @classmethod
    def of(cls, step: Step, offsets: torch.Tensor, slots: torch.Tensor, has_state: torch.Tensor) -> "_Verifying":
        accepted, logits = step.drafts.accepted[: len(slots)], step.drafts.logits[: len(slots)]
        is_prompt = offsets.diff() > logits
        tokens = torch.arange(len(step.positions), dtype=offsets.dtype, device=offsets.device)
        sequences = torch.searchsorted(offsets[1:], tokens, right=True).clamp_(max=len(slots) - 1)
        return cls(
            step.positions,
            offsets,
            has_state=has_state,
            state_slots=slots[:, 0].masked_fill(~is_prompt, -1),
            starts=slots.gather(1, (accepted[:, None] - 1).clamp_(min=0))[:, 0].masked_fill(is_prompt, -1),
            snapshots=slots,
            is_prompt_token=is_prompt[sequences],
        )

    def recur(self, operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
        prompts = super().recur(operator, *args, **options)
        sequences = {"offsets": self.offsets, "slots": self.starts, "has_state": self.has_state}
        drafts = operator(*args, **sequences, snapshot_slots=self.snapshots, update_state=False, **options)
        return prompts.where(self.is_prompt_token.view(-1, *[1] * (prompts.ndim - 1)), drafts)
