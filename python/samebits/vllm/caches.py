"""Tells vLLM what each layer keeps, and turns its metadata for a step into that layer's `nn.Batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba import abstract, mamba_utils
from vllm.v1.attention import backend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

import samebits as sb
from samebits import nn
from samebits.vllm.hooks import changed

FP8_TYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Builder(backend.AttentionMetadataBuilder):
    """Our kernels plan on the device, from the tensors that vLLM has anyway. So any batch can be a CUDA graph."""

    _cudagraph_support = backend.AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class _Unused(backend.AttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise changed("the model runner calls attention layers itself")


class Backend(backend.AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: _Unused)
    get_builder_cls = staticmethod(lambda: Builder)
    supports_batch_invariance = supports_sliding_window = staticmethod(lambda: True)

    @staticmethod
    def get_kv_cache_shape(pages: int, page_length: int, heads: int, dim: int, *_: Any, **__: Any) -> tuple[int, ...]:
        """Later versions fix this layout themselves."""
        return pages, heads, page_length, 2 * dim


class RecurrentBackend(Backend):
    is_ssm = staticmethod(lambda: True)


class KeysAndValues(Attention):
    def __init__(self, config: Any, prefix: str, part: nn.Attention, heads: int, scales: Mapping[str, Any]) -> None:
        options = {"cache_config": config.cache_config, "prefix": prefix, "attn_backend": Backend}
        super().__init__(
            heads, part.head_dim, 1.0, heads // part.group, per_layer_sliding_window=part.window, **options
        )
        self.sliding_window = part.window  # vLLM frees the pages before it
        self.prefix, self._scales, self._fp8 = prefix, scales, FP8_TYPES.get(config.cache_config.cache_dtype)

    def pool_on_meta(self) -> torch.Tensor:
        return torch.empty(2, self.num_kv_heads, 16, 2 * self.head_size, dtype=self.kv_cache_torch_dtype, device="meta")

    def tensors(self, pool: torch.Tensor) -> tuple[Any, ...]:
        if pool.ndim != 4 or (pool.shape[1], pool.shape[3]) != (self.num_kv_heads, 2 * self.head_size):
            raise changed(f"a layer's cache has the shape {list(pool.shape)}")
        halves = pool.view(self._fp8 or pool.dtype).transpose(1, 2).chunk(2, -1)
        scales = (self._scales.get(f"{self.prefix}.{name}_scale") if self._fp8 else None for name in "kv")
        return tuple(
            x if scale is None else sb.Quantized(x, scale.to(x.device), "fp8_tensor")
            for x, scale in zip(halves, scales, strict=True)
        )

    def fields(self, metadata: Any, tokens: int) -> dict[str, Any]:
        slots = metadata.slot_mapping[:tokens]
        slots = slots if len(slots) == tokens else torch.nn.functional.pad(slots, (0, tokens - len(slots)), value=-1)
        return {"slots": slots, "lengths": metadata.seq_lens, "page_table": metadata.block_table_tensor}


class RecurrentStates(torch.nn.Module, abstract.MambaBase):
    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        self.prefix, self._config = prefix, config
        config.compilation_config.static_forward_context[prefix] = self

    def get_state_shape(self) -> Any:
        return state_shapes(self._config)

    def get_state_dtype(self) -> Any:
        return state_types(self._config)

    def get_attn_backend(self) -> Any:
        return RecurrentBackend

    def pool_on_meta(self) -> list[torch.Tensor]:
        kinds = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        return [torch.empty(1, *shape, dtype=dtype, device="meta") for shape, dtype in kinds]

    def tensors(self, pools: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        history, state = pools
        return history if mamba_utils.is_conv_state_dim_first() else history.mT, state

    def fields(self, metadata: Any, tokens: int) -> dict[str, Any]:
        """A sequence's state is in the page of its last token. vLLM has copied it there if that page is new."""
        lengths, new = metadata.seq_lens, metadata.query_start_loc.diff()
        columns = ((lengths - 1) // self._config.cache_config.mamba_block_size).clamp(min=0)
        slots = metadata.block_table_tensor.gather(1, columns[:, None].long())[:, 0]
        # Page 0 belongs to no request. vLLM's warm-up passes and its padding name it.
        return {"state_slots": slots.masked_fill((new == 0) | (slots == 0), -1), "has_state": lengths > new}


def state_shapes(config: Any) -> Any:
    text, ranks = config.model_config.hf_text_config, config.parallel_config.tensor_parallel_size
    heads, dims = (
        (text.linear_num_key_heads, text.linear_num_value_heads),
        (text.linear_key_head_dim, text.linear_value_head_dim),
    )
    return mamba_utils.MambaStateShapeCalculator.gated_delta_net_state_shape(
        ranks, *heads, *dims, text.linear_conv_kernel_dim
    )


def state_types(config: Any) -> tuple[torch.dtype, torch.dtype]:
    return config.model_config.dtype, torch.float32


@dataclass
class Step(nn.Batch):
    """Layers that keep different things have different metadata, and those that keep the same share theirs."""

    holders: Sequence[Any] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    _fields: dict[int, dict[str, Any]] = field(default_factory=dict)

    def at(self, layer: int) -> nn.Batch:
        holder = self.holders[layer]
        metadata = self.metadata[holder.prefix]
        if id(metadata) not in self._fields:
            self._fields[id(metadata)] = holder.fields(metadata, len(self.positions))
        cache = nn.Cache(0, 0, layers={layer: holder.tensors(holder.kv_cache)})
        return nn.Batch(self.positions, metadata.query_start_loc, cache=cache, **self._fields[id(metadata)]).at(layer)
