"""Tells vLLM what each attention layer keeps, and turns its metadata for a step into that layer's `nn.Batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention import backend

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

    def batch(self, metadata: Any, step: "Step") -> nn.Batch:
        slots, tokens = metadata.slot_mapping[: len(step.positions)], len(step.positions)
        slots = slots if len(slots) == tokens else torch.nn.functional.pad(slots, (0, tokens - len(slots)), value=-1)
        paging = {"slots": slots, "lengths": metadata.seq_lens, "page_table": metadata.block_table_tensor}
        return nn.Batch(step.positions, metadata.query_start_loc, **paging)


@dataclass
class Step(nn.Batch):
    """Layers that keep different things have different metadata, and those that keep the same share theirs.

    Attributes:
        drafts: Under speculative decoding of a hybrid, its `states.Drafts`.
    """

    holders: Sequence[Any] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    drafts: Any = None
    _batches: dict[int, nn.Batch] = field(default_factory=dict)

    def at(self, layer: int) -> nn.Batch:
        holder = self.holders[layer]
        metadata = self.metadata[holder.prefix]
        if id(metadata) not in self._batches:
            self._batches[id(metadata)] = holder.batch(metadata, self)
        batch = self._batches[id(metadata)].at(layer)
        batch.cache = nn.Cache(0, 0, layers={layer: holder.tensors(holder.kv_cache)})
        return batch
